"""Stretching an image to a size, or scaling it until it covers that and cropping the centre."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image, ImageOps
from scipy.sparse import csr_array

# Dividing by less would magnify the bicubic kernel's negative lobes.
_LEAST_VALID_WEIGHT = 0.5


def resize_bytes(values: np.ndarray, size: tuple[int, int], crop: bool) -> np.ndarray:
    """Resize any number of 8-bit bands exactly as a photo's are resized."""
    if values.shape[:2] == size:
        return values
    if values.shape[2] == 3:
        return resize_photo(Image.fromarray(values), size, crop)
    return np.dstack(
        [resize_photo(Image.fromarray(b), size, crop) for b in np.moveaxis(values, 2, 0)]
    )


def resize_photo(image: Image.Image, size: tuple[int, int], crop: bool) -> np.ndarray:
    resized = (
        ImageOps.fit(image, size[::-1])
        if crop
        else image.resize(size[::-1], Image.Resampling.BICUBIC)
    )
    return np.asarray(resized).reshape(*size, -1)


def resize_band(band: np.ndarray, size: tuple[int, int], crop: bool = False) -> np.ndarray:
    """A photo's kernel and geometry in float64, as a normalised convolution around NaN."""
    if band.shape == size:
        return band
    scales = band.shape[0] / size[0], band.shape[1] / size[1]
    both = map(_bicubic_weights, band.shape, size, [min(scales)] * 2 if crop else scales)
    (down, nearest_rows), (across, nearest_columns) = both

    def convolve(plane: np.ndarray) -> np.ndarray:
        return (across @ (down @ plane).T).T

    missing = np.isnan(band)
    if not missing.any():
        return convolve(band)
    valid_weight = 1 - convolve(missing)
    # Where most of the weight is missing the nearest pixel decides, so gaps keep their area.
    return np.divide(
        convolve(np.where(missing, 0, band)),
        valid_weight,
        out=band[np.ix_(nearest_rows, nearest_columns)],
        where=valid_weight >= _LEAST_VALID_WEIGHT,
    )


@lru_cache(maxsize=16)
def _bicubic_weights(n_old: int, n_new: int, scale: float) -> tuple[csr_array, np.ndarray]:
    """The matrix that resamples one axis, and the old pixel under each new one's centre."""
    centres = n_old / 2 + (np.arange(n_new) + 0.5 - n_new / 2) * scale
    nearest = centres.astype(np.intp)
    stretch = max(scale, 1)  # antialiasing
    reach = math.ceil(2 * stretch)
    taps = nearest[:, None] + np.arange(-reach, reach + 1)
    x = np.abs(taps + 0.5 - centres[:, None]) / stretch
    # Keys' kernel with a = -1/2.
    weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    used = (x < 2) & (taps >= 0) & (taps < n_old)
    weights /= weights.sum(axis=1, keepdims=True, where=used)
    return csr_array((weights[used], (used.nonzero()[0], taps[used])), (n_new, n_old)), nearest
