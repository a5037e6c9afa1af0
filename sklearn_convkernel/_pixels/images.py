"""Finding the height, width and channel axes of images."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral

import numpy as np

DATA_FORMATS = ("auto", "channels_first", "channels_last")

_USUAL_CHANNEL_COUNTS = (1, 3, 4)
_WIDEST_PIXEL = 32
# A matrix with so few lines, each so many times longer than their number, is a set of signals.
_MOST_SIGNAL_CHANNELS = 16
_LEAST_SIGNAL_ASPECT = 8


def channels_first(
    samples: np.ndarray, image_shape: Sequence[int] | None, data_format: str
) -> np.ndarray:
    """View samples as images of shape (n, channels, height, width)."""
    samples = unflatten(samples, image_shape)
    shape = samples.shape[1:]
    if len(shape) == 1:
        if shape[0] > _WIDEST_PIXEL:
            raise ValueError(
                f"X has flat rows of {shape[0]} values, which do not say what shape the images "
                "have. Pass images, or set image_shape to the argument of row.reshape"
                f"{_suggest_shapes(shape[0])}. If X is one image, pass image[None]."
            )
        return samples[:, :, None, None]
    if len(shape) == 2:
        return samples[:, None]
    if len(shape) > 3:
        raise ValueError(
            "Images must have shape (n, h, w), (n, h, w, c) or (n, c, h, w); "
            f"got an array of shape {samples.shape}."
        )
    axis, *others = channel_axes(shape, data_format)
    if others:
        raise ValueError(
            f"The channel axis of images of shape {shape} is ambiguous. "
            "Set data_format='channels_first' or data_format='channels_last'."
        )
    return np.moveaxis(samples, 1 + axis, 1)


def channel_axes(shape: tuple[int, ...], data_format: str) -> tuple[int, ...]:
    """The axis of a sample that indexes its channels: none, one or, if ambiguous, both ends."""
    if len(shape) == 2:
        count, length = sorted(shape)
        is_signal = count <= _MOST_SIGNAL_CHANNELS and length >= _LEAST_SIGNAL_ASPECT * count
        return (shape.index(count),) if is_signal else ()
    if len(shape) != 3:
        return ()
    if data_format != "auto":
        return (0,) if data_format == "channels_first" else (2,)
    first, middle, last = shape
    for first_fits, last_fits in (
        (first in _USUAL_CHANNEL_COUNTS, last in _USUAL_CHANNEL_COUNTS),
        (middle == last, first == middle),
    ):
        if first_fits != last_fits:
            return (0,) if first_fits else (2,)
    return 0, 2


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
    is_colour = last in _USUAL_CHANNEL_COUNTS and (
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


def unflatten(samples: np.ndarray, image_shape: Sequence[int] | None) -> np.ndarray:
    """View flat rows in the shape that the user has declared, if any."""
    if image_shape is None:
        return samples
    if np.shape(image_shape) not in ((2,), (3,)) or not all(
        isinstance(side, Integral) for side in image_shape
    ):
        raise ValueError(f"image_shape must be two or three integers; got {image_shape!r}.")
    mismatch = ValueError(
        f"image_shape={image_shape!r} does not fit samples of shape {samples.shape[1:]}. "
        "It is the argument of row.reshape for flat rows; images need none."
    )
    try:
        shape = samples[0].reshape(image_shape).shape
    except ValueError:
        raise mismatch from None
    if samples.ndim > 2 and samples.shape[1:] != shape:
        raise mismatch
    return samples.reshape(len(samples), *shape)


def _suggest_shapes(width: int) -> str:
    shapes: list[tuple[int, ...]] = []
    for channels in (1, 3):
        side = math.isqrt(width // channels)
        if channels * side * side == width:
            shapes += [(side, side)] if channels == 1 else [(side, side, 3), (3, side, side)]
    return ", such as " + (" or ".join(map(str, shapes)) or "(height, width, channels)")
