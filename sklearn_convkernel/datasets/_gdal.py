"""What GDAL's tags and sidecars say of a TIFF's values."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

_METADATA_TAG, _NODATA_TAG = 42112, 42113


def scales_and_offsets(page: Any, n_bands: int) -> np.ndarray:
    """Of shape (2, bands)."""
    found = np.repeat([[1.0], [0.0]], n_bands, axis=1)
    for item in ElementTree.fromstring(page.tags.valueof(_METADATA_TAG) or "<_/>"):
        if (role := item.get("role", "").lower()) in ("scale", "offset"):
            found[int(role == "offset"), int(item.get("sample", 0))] = float(item.text or "")
    return found


def sidecar_mask(file: Path) -> np.ndarray | None:
    """As (height, width, bands), with 0 where a pixel is missing."""
    from tifffile import TiffFile

    if not (sidecar := file.with_name(f"{file.name}.msk")).is_file():
        return None
    with TiffFile(sidecar) as tiff:
        values = (page := tiff.pages.first).asarray()
        return np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)


def nodata_values(page: Any) -> list[Any]:
    """GDAL's nodata value in the file's own type. tifffile reads several spellings of it as 0."""
    text = str(page.tags.valueof(_NODATA_TAG, "")).strip().replace(",", ".")
    if not text:
        return []
    try:
        # MSVC spells NaN and infinity with a hash.
        number = math.nan if "#" in text else float(text)
    except ValueError:
        raise ValueError(f"a GDAL nodata value of {text!r}; set it to a number") from None
    if page.dtype.kind in "fc":
        largest = float(np.finfo(page.dtype).max)
        # The extreme of a type is often written with too few digits, or too many.
        is_extreme = abs(number) >= largest * (1 - 1e-5)
        numbers = [number, math.copysign(largest, number)] if is_extreme else [number]
        with np.errstate(over="ignore"):
            return [page.dtype.type(each) for each in numbers]
    if not number.is_integer():
        return []
    level = int(text) if text.lstrip("+-").isdigit() else int(number)
    limits = np.iinfo(np.uint8 if page.dtype.kind == "b" else page.dtype)
    return [limits.dtype.type(level)] if limits.min <= level <= limits.max else []
