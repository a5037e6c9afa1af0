"""What each axis of a sample is: the one place that reads that from a shape."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

DATA_FORMATS = ("auto", "channels_first", "channels_last")
USUAL_CHANNEL_COUNTS = (1, 3, 4)

_WIDEST_PIXEL = 32
# A matrix with so few lines, each so many times longer than their number, is a set of signals.
_MOST_SIGNAL_CHANNELS = 16
_LEAST_SIGNAL_ASPECT = 8


class Axes(NamedTuple):
    """The `shape` of a sample, with a flat row unfolded, and which of its axes are what.

    All but `channel_axis` are in space. An estimator stores this as a plain tuple.
    """

    shape: tuple[int, ...]
    channel_axis: int | None
    spatial_dims: int = 2

    @classmethod
    def of(
        cls,
        samples: np.ndarray,
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        spatial_dims: int | None = None,
    ) -> Self:
        """By what the user has declared, and else by the shape. Where that leaves doubt, raises."""
        shape = unflatten(samples, image_shape).shape[1:]
        spatial_dims = spatial_dims or (3 if len(shape) > 3 else 2)
        if len(shape) == 1:
            if shape[0] > _WIDEST_PIXEL:
                raise ValueError(
                    f"X has flat rows of {shape[0]} values, which do not say what shape the images "
                    "have. Pass images, or set image_shape to the argument of row.reshape"
                    f"{_suggest_shapes(shape[0])}. If X is one image, pass image[None]."
                )
            return cls(shape, 0, spatial_dims)
        if len(shape) == spatial_dims:
            return cls(shape, None, spatial_dims)
        if len(shape) != spatial_dims + 1:
            raise ValueError(f"{_FORMS[spatial_dims]}; got an array of shape {samples.shape}.")
        axis, *others = end_axes(shape, data_format)
        if others:
            first, last = cls(shape, 0, spatial_dims), cls(shape, spatial_dims, spatial_dims)
            raise ValueError(
                f"The channel axis of samples of shape {shape} is ambiguous. Set "
                f"data_format='channels_first' for {first}, or data_format='channels_last' for "
                f"{last}." + _OR_VOLUMES * (spatial_dims == 2)
            )
        return cls(shape, axis, spatial_dims)

    @property
    def is_volume(self) -> bool:
        return self.spatial_dims == 3

    @property
    def planes_shape(self) -> tuple[int, ...]:
        """The channels, and then the sides. A pixel or a signal gets sides of 1."""
        sides = [side for axis, side in enumerate(self.shape) if axis != self.channel_axis]
        channels = 1 if self.channel_axis is None else self.shape[self.channel_axis]
        return channels, *sides, *[1] * (self.spatial_dims - len(sides))

    @property
    def data_format(self) -> str:
        return "channels_last" if self.channel_axis else "channels_first"

    def planes(self, samples: Any) -> Any:
        """A view (n, channels, *sides) of an array or a tensor."""
        samples = samples.reshape(-1, *self.shape)
        for axis in range(self.channel_axis or 0, 0, -1):
            samples = samples.swapaxes(axis, axis + 1)
        return samples.reshape(-1, *self.planes_shape)

    def __str__(self) -> str:
        channels, *sides = self.planes_shape
        unit = "voxels" if self.is_volume else "pixels"
        return f"{'x'.join(map(str, sides))} {unit} of {channels} channel{'s' * (channels > 1)}"


_FORMS = {
    2: "Images must have shape (n, h, w), (n, h, w, c) or (n, c, h, w), and volumes need "
    "VolumeFeatures or a one-step estimator",
    3: "Volumes must have shape (n, d, h, w), (n, d, h, w, c) or (n, c, d, h, w)",
}
_OR_VOLUMES = " For volumes of one channel, pass X[..., None]."


def end_axes(shape: tuple[int, ...], data_format: str) -> tuple[int, ...]:
    """Which end of a sample has the channels: one of them or, if that is ambiguous, both.

    An end of a usual size speaks for itself, and so does one beside a square image.
    """
    ends = 0, len(shape) - 1
    if data_format != "auto":
        return (ends[data_format == "channels_last"],)
    by_size = [shape[end] in USUAL_CHANNEL_COUNTS for end in ends]
    by_square = [shape[-2] == shape[-1], shape[-3] == shape[-2]]
    votes = [ends[last] for first, last in (by_size, by_square) if first != last]
    if len(shape) > 3 and len(votes) < 2:
        # A few slices are as usual as a few channels, so here the channels must be the fewer.
        end = votes[0] if votes else ends[1]
        return (end,) if shape[end] == min(shape[0], shape[-1]) else ends
    return (votes[0],) if len(set(votes)) == 1 else ends


def channel_axes(shape: tuple[int, ...], data_format: str) -> tuple[int, ...]:
    """For steps that take any samples: no axis, the lines of a signal, or `end_axes`."""
    if len(shape) == 2:
        count, length = sorted(shape)
        is_signal = count <= _MOST_SIGNAL_CHANNELS and length >= _LEAST_SIGNAL_ASPECT * count
        return (shape.index(count),) if is_signal else ()
    return end_axes(shape, data_format) if len(shape) == 3 else ()


def unflatten(samples: np.ndarray, image_shape: Sequence[int] | None) -> np.ndarray:
    """View flat rows in the shape that the user has declared, if any."""
    if image_shape is None:
        return samples
    if np.shape(image_shape) not in ((2,), (3,), (4,)) or not all(
        isinstance(side, Integral) for side in image_shape
    ):
        raise ValueError(f"image_shape must be two to four integers; got {image_shape!r}.")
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
