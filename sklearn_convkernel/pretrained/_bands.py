"""Showing images of any number of bands to a network of a fixed number of channels."""

import math

import numpy as np
from scipy.fft import idct

_KEPT_VARIANCE = 0.99
_MOST_PASSES = 4


def mix_bands(images: np.ndarray, width: int) -> np.ndarray:
    """A matrix (passes * width, bands) for standardised images (n, bands, height, width).

    Each pass of the network gets `width` principal components. The first becomes brightness and
    the others colour, so that a grey image stays grey.
    """
    if (n_bands := images.shape[1]) == width:
        return np.eye(width)
    pixels = np.moveaxis(images, 1, 0).reshape(n_bands, -1).astype(np.float64)
    variances, axes = (at[..., ::-1] for at in np.linalg.eigh(pixels @ pixels.T / pixels.shape[1]))
    # The sign of an axis is arbitrary, and must be the same on every machine.
    axes = axes * np.where(np.linspace(1, 2, n_bands) @ axes < 0, -1, 1)
    n_needed = 1 + np.searchsorted(variances.cumsum(), _KEPT_VARIANCE * variances.sum())
    passes = []
    for first in range(0, width * min(_MOST_PASSES, math.ceil(n_needed / width)), width):
        own = slice(first, first + width)
        scale = math.sqrt(width / (variances[own].sum() or 1))
        passes.append(scale * idct(axes[:, own].T, n=width, axis=0, norm="ortho"))
    return np.vstack(passes)
