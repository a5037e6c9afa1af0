"""Finding the image in a TIFF among overviews and masks, and what its axes are."""

import re
import struct
from typing import Any, BinaryIO

import numpy as np

from ._request import Request

_SIDE_PICTURES = {"thumbnail", "label", "macro"}
_MASK_PHOTOMETRIC = 4
# No image is this narrow, but many have this many bands.
_FEW_BANDS = 16


def open_tiff(stream: BinaryIO, request: Request) -> Any:
    """Without the metadata that would pull in other files. Its pages hold all that this one has."""
    from tifffile import TiffFile

    tiff = TiffFile(stream, is_mmstack=False, is_ndtiff=False)
    if tiff.is_ome and len(set(re.findall(r"urn:uuid:[\w-]+", tiff.ome_metadata or ""))) > 1:
        # The sizes may be in a companion file.
        stated = re.search(r'SizeZ="(\d+)"', tiff.ome_metadata or "")
        depth, n_pages = int(stated[1]) if stated else 1, len(tiff.pages)
        if min(depth, n_pages) > 1 and not (request.depth and n_pages == depth):
            raise ValueError(
                "one file of an OME set with a depth; give size three sides if its pages are just "
                "the slices, or else save each volume as an OME file of its own"
            )
        tiff.is_ome = False
    return tiff


def find_image(tiff: Any) -> tuple[list[Any], list[Any]]:
    """The series or pages that hold the bands, and those that hold masks."""
    _refuse_truncated(tiff)
    first = tiff.pages.first
    is_alone = len(tiff.pages) == 1 and not first.subifds and not first.is_stk
    # Parsing series costs as much as decoding a small photo.
    if is_alone and not first.is_imagej and not re.search('truncated|"axes"', first.description):
        return [first], []
    # Without metadata, tifffile would sort the pages by their compression and size.
    is_plain = tiff.series[0].kind == "generic"
    every = [page.aspage() for page in tiff.pages] if is_plain else tiff.series
    whole = [
        s
        for s in every
        if not s.keyframe.is_reduced and getattr(s, "name", "").lower() not in _SIDE_PICTURES
    ]
    masks = [s for s in whole if s.keyframe.is_mask or s.keyframe.photometric == _MASK_PHOTOMETRIC]
    parts = [s for s in whole if not any(s is mask for mask in masks)] or every[:1]
    if len(parts) > 1 and tiff.series[0].kind == "ome":
        raise ValueError(f"an OME file of {len(parts)} series, such as wells; save each on its own")
    return parts, masks


def pages_of(parts: list[Any]) -> list[Any]:
    """A part is a series of pages, or one page."""
    return [page for part in parts for page in (part if hasattr(part, "levels") else [part])]


def _refuse_truncated(tiff: Any) -> None:
    """tifffile returns the pages that are left, and JPEG pads what is cut."""
    if not len(tiff.pages):
        raise ValueError("a damaged or truncated TIFF")
    file, last = tiff.filehandle, tiff.pages[-1]
    file.seek(tiff.pages.next_page_offset)
    link = file.read(tiff.tiff.offsetsize).ljust(tiff.tiff.offsetsize, b"\0")
    ends = map(sum, zip(last.dataoffsets, last.databytecounts, strict=False))
    # Some writers misstate the length of uncompressed data, where a short read raises anyway.
    is_cut = last.keyframe.compression != 1 and max(ends, default=0) > file.size
    if is_cut or struct.unpack(tiff.tiff.offsetformat, link)[0] >= file.size:
        raise ValueError("a damaged or truncated TIFF")


def named_axes(part: Any, request: Request) -> str:
    """A letter for each axis. If a volume is asked for and none is Z, the pages are slices."""
    axes = part.axes
    if "Y" not in axes or "X" not in axes:
        axes = part.keyframe.axes.rjust(len(part.shape), "Q")
    may_end_in_bands = re.fullmatch("QQ+YX" if request.depth else "Q+YX", axes)
    if may_end_in_bands and _has_bands_last(part.shape[-3:], request.size):
        axes = f"{axes[1:]}C"
    return re.sub("[QIT]", "Z", axes, count=1) if request.depth and "Z" not in axes else axes


def _has_bands_last(shape: tuple[int, int, int], size: tuple[int, int]) -> bool:
    """Unless told otherwise, tifffile writes (height, width, bands) as a page for each row."""
    first, middle, last = shape
    for pages, rows in (
        (size == shape[1:], size == shape[:2]),
        (middle == last, first == middle),
        (first <= _FEW_BANDS, last <= _FEW_BANDS),
    ):
        if pages != rows:
            return rows
    raise ValueError(
        f"a TIFF that does not say whether it has {first} bands of {middle}x{last} pixels or "
        f"{last} of {first}x{middle}; save it with metadata={{'axes': 'CYX'}} or 'YXC', or load it "
        "at one of those sizes"
    )


def read_bands(part: Any, request: Request) -> np.ndarray:
    """(height, width, bands), into which the depth, the time and the other axes are folded."""
    values, axes = part.asarray(maxworkers=1), named_axes(part, request)
    if values.shape != part.shape:
        raise ValueError(f"a damaged TIFF, with data of shape {values.shape} for {part.shape}")
    named = [axes.index(name) for name in "YXZT" if name in axes]
    values = np.moveaxis(values, named, range(len(named)))
    return values.reshape(*values.shape[:2], -1)
