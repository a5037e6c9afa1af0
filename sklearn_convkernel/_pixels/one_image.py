"""Noticing one image where a set of samples is expected."""

import warnings

import numpy as np

from .axes import USUAL_CHANNEL_COUNTS


def warn_if_one_image(samples: np.ndarray) -> None:
    """For unlabelled samples. With labels, their number shows what X is."""
    if _resembles_one_image(samples):
        warnings.warn(
            f"X has shape {samples.shape}, as one image might, and is read as {len(samples)} "
            f"samples of shape {samples.shape[1:]}. For one image, pass image[None]. To confirm "
            "that these are samples, pass y.",
            stacklevel=5,
        )


def _resembles_one_image(samples: np.ndarray) -> bool:
    if samples.ndim == 2:
        short, long = sorted(samples.shape)
        return short >= 4 and (short == long or (long <= 4 * short and _is_smooth(samples)))
    if samples.ndim != 3:
        return False
    first, middle, last = samples.shape
    if first == 3 and min(middle, last) >= 16:
        return True
    short, long = sorted((first, middle))
    if 2 * last > short:
        return False
    is_colour = last in USUAL_CHANNEL_COUNTS and (
        long <= 2 * short or (long <= 4 * short and _is_smooth(samples[..., 0]))
    )
    return short == long or is_colour


def _is_smooth(matrix: np.ndarray) -> bool:
    """Whether neighbours are alike along both axes, as pixels are and a table's rows are not."""
    corner = matrix[:256, :256].astype(float)
    return all(
        np.abs(np.diff(lines, axis=0)).mean()
        < 0.7 * np.abs(lines - np.roll(lines, len(lines) // 2, axis=0)).mean()
        for lines in (corner, corner.T)
    )
