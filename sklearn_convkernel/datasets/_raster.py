"""A file's numbers and their meaning, and the pixels that they become."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._request import Request
from ._resizing import resize_band, resize_bytes

# Below this, neighbouring integers stay apart in float32 even after scaling.
_FLOAT32_LEVELS = 2**23
_USUAL_FILL_VALUES = (-9999, -99999, -32767, -32768, -(2**31))
_LOWEST_REAL_VALUE = -3.4e38
# For each EXIF orientation: whether to transpose, then the steps along the rows and the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # (height, width, bands)
    full_scale: float  # the stored value that becomes 255
    missing: np.ndarray | None = None  # of the same shape; NaN and infinities need no entry
    white: int | None = None  # where larger values are darker, what they are subtracted from
    has_alpha: bool = False  # whether the last band is opacity
    orientation: Any = 1
    depth: int = 1  # the bands are those of each of so many slices in turn


def usual_full_scale(dtype: np.dtype) -> int:
    if dtype.kind in "fc":
        return 1
    return 255 if dtype.itemsize == 1 else 65535


def to_pixels(raster: Raster, request: Request) -> np.ndarray:
    """Upright, of the size requested, and as uint8, float32 or float64. A volume has four axes."""
    pixels = _resized_bands(raster, request)
    if raster.depth == 1:
        return pixels
    slices = np.moveaxis(pixels.reshape(*request.size, raster.depth, -1), 2, 0)
    if request.depth in (None, raster.depth):
        return slices
    rows = slices.reshape(raster.depth, -1).astype(np.float64)
    rows = resize_band(rows, (request.depth or 1, rows.shape[1]))
    rows = np.rint(rows).clip(0, 255) if pixels.dtype == np.uint8 else rows
    return rows.reshape(-1, *slices.shape[1:]).astype(pixels.dtype)


def _resized_bands(raster: Raster, request: Request) -> np.ndarray:
    if request.raw:
        raster = Raster(raster.values, 255, raster.missing, orientation=raster.orientation)
    values = _upright(raster.values, raster.orientation)
    missing = None
    if raster.missing is not None and raster.missing.any():
        missing = _upright(raster.missing, raster.orientation)
    if values.dtype == np.uint8 and missing is None and not raster.has_alpha:
        return resize_bytes(_byte_levels(values, raster), request.size, request.crop)

    pixels = np.empty((*request.size, values.shape[2] - raster.has_alpha))
    # Subtracting small floats from white would leave float32 too few digits for them.
    fits_float32 = raster.white is None or values.dtype.kind != "f"
    with np.errstate(over="ignore", invalid="ignore"):
        for index in range(pixels.shape[2]):
            band = values[..., index].astype(np.float64, order="C")
            if missing is not None:
                band[missing[..., index]] = np.nan
            if not request.raw:
                _blank_untagged_fill(band)
            fits_float32 = fits_float32 and _fits_float32(band, values.dtype)
            _rescale(band, raster, values[..., -1])
            band[np.isinf(band)] = np.nan
            pixels[..., index] = resize_band(band, request.size, request.crop)
        narrow = pixels.astype(np.float32)
    return narrow if fits_float32 and not np.isinf(narrow).any() else pixels


def _upright(array: np.ndarray, orientation: Any) -> np.ndarray:
    transpose, down, across = _TURNS.get(orientation, (False, 1, 1))
    return (array.swapaxes(0, 1) if transpose else array)[::down, ::across]


def _byte_levels(values: np.ndarray, raster: Raster) -> np.ndarray:
    if raster.white is not None:
        values = raster.white - values
    if raster.full_scale == 255:
        return values
    return np.rint(np.arange(256) * 255 / raster.full_scale).clip(0, 255).astype(np.uint8)[values]


def _blank_untagged_fill(band: np.ndarray) -> None:
    """Resizing would smear a fill value into numbers that nothing could tell from data."""
    least = np.fmin.reduce(band, axis=None)
    if least in _USUAL_FILL_VALUES or least <= _LOWEST_REAL_VALUE:
        is_fill = band == least
        if not (band[~is_fill] < least / 2).any():
            band[is_fill] = np.nan


def _fits_float32(band: np.ndarray, stored: np.dtype) -> bool:
    if np.can_cast(stored, np.float32):
        return True
    if stored.kind == "f":
        return np.array_equal(band, band.astype(np.float32), equal_nan=True)
    return not (np.abs(band) > _FLOAT32_LEVELS).any()


def _rescale(band: np.ndarray, raster: Raster, alpha: np.ndarray) -> None:
    if raster.white is not None:
        np.subtract(raster.white, band, out=band)
    if raster.full_scale != 255:
        band *= 255
        band /= raster.full_scale
    if raster.has_alpha:
        band += (255 - band) * (1 - alpha / raster.full_scale)
