"""Finding the height, width and channel axes of images."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

DATA_FORMATS = ("auto", "channels_first", "channels_last")

_USUAL_CHANNEL_COUNTS = (1, 3, 4)
_WIDEST_PIXEL = 32


class Crops(np.ndarray):
    """Checked images (n, channels, height, width), which need not have the size of those in fit."""


def channels_first(
    samples: np.ndarray, image_shape: Sequence[int] | None, data_format: str
) -> np.ndarray:
    """View samples as images of shape (n, channels, height, width)."""
    if image_shape is not None:
        samples = _reshape(samples, image_shape)
    shape = samples.shape[1:]
    if len(shape) == 1:
        if shape[0] > _WIDEST_PIXEL:
            raise ValueError(
                f"X has flat rows of {shape[0]} values, which do not say what shape the images "
                "have. Pass images, or set image_shape to the argument of row.reshape"
                f"{_suggest_shapes(shape[0])}."
            )
        return samples[:, :, None, None]
    if len(shape) == 2:
        return samples[:, None]
    if len(shape) > 3:
        raise ValueError(
            "Images must have shape (n, h, w), (n, h, w, c) or (n, c, h, w); "
            f"got an array of shape {samples.shape}."
        )
    if data_format == "auto":
        data_format = _find_channels(shape)
    return samples if data_format == "channels_first" else np.moveaxis(samples, 3, 1)


def _reshape(samples: np.ndarray, image_shape: Sequence[int]) -> np.ndarray:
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


def _find_channels(shape: tuple[int, ...]) -> str:
    first, middle, last = shape
    for first_fits, last_fits in (
        (first in _USUAL_CHANNEL_COUNTS, last in _USUAL_CHANNEL_COUNTS),
        (middle == last, first == middle),
    ):
        if first_fits != last_fits:
            return "channels_first" if first_fits else "channels_last"
    raise ValueError(
        f"The channel axis of images of shape {shape} is ambiguous. "
        "Set data_format='channels_first' or data_format='channels_last'."
    )


def _suggest_shapes(width: int) -> str:
    shapes: list[tuple[int, ...]] = []
    for channels in (1, 3):
        side = math.isqrt(width // channels)
        if channels * side * side == width:
            shapes += [(side, side)] if channels == 1 else [(side, side, 3), (3, side, side)]
    return ", such as " + (" or ".join(map(str, shapes)) or "(height, width, channels)")
