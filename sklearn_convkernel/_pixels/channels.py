"""Robust statistics of each channel, and the scaling and imputation that follow from them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .._runtime.device import to_tensor
from .._runtime.lazy import LazyRows, Samples, rows_per_part
from .._runtime.memory import spans
from .axes import channel_axes
from .fences import count_levels, extremes, fences, signal_fences, thinned

OUTLIERS = ("compress", "keep")

_SAMPLE_VALUES = 2**20
_FEWEST_SAMPLED, _MOST_SAMPLED = 32, 1024
# Neighbouring lines whose spreads differ this many times are different quantities.
_LEAST_LINE_CONTRAST = 20
# Past a fence, values grow with the logarithm of their excess, in steps of this many deviations.
_COMPRESSION_WIDTH = 0.5
# When deviations are averaged, none counts for more than this many times the fences' distance.
_MOST_DEVIATION = 10
# In standard deviations. Sparse images have wider fences, which would let one pixel set the mean.
_USUAL_FENCE_DISTANCE = 20


class Channels(NamedTuple):
    """Statistics of the training images, as arrays that broadcast against one image.

    Values outside the fences `low` and `high` are outliers, and `mean` and `scale` ignore them.
    They are compressed or, where the fences are wide enough that it `drops_outliers`, missing.
    The other fields summarise `ImageSummary` over the images, to notice a change of unit.
    """

    mean: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    usual_peak: np.ndarray
    least_peak: np.ndarray
    most_deviation: np.ndarray
    share_with_outliers: np.ndarray
    share_negative: np.ndarray
    share_in_0_to_1: np.ndarray
    drops_outliers: np.ndarray

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of an image that index its channels."""
        return tuple(axis for axis, side in enumerate(self.mean.shape) if side > 1)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(*map(function, self))

    def prepare(self, images: torch.Tensor, scale: bool) -> torch.Tensor:
        """Impute missing pixels with the mean. With `scale`, standardise and compress outliers."""
        mean, spread, low, high = self._like(images)
        if not scale:
            return torch.where(images.isnan(), mean, images)
        if self.drops_outliers.any():
            images = without_outliers(images, low, high)
        scaled = (images - mean).div_(spread)
        pixels = [axis - low.ndim for axis, side in enumerate(low.shape) if side == 1]
        least = most = images
        if pixels:  # Given no axes, torch would reduce them all.
            least, most = images.amin(pixels, keepdim=True), images.amax(pixels, keepdim=True)
        # Few images have an outlier or a missing pixel.
        if (rows := ~((least >= low) & (most <= high)).flatten(1).all(dim=1)).any():
            scaled[rows] = standardized(images[rows], mean, spread, low, high)
        return scaled

    def unscale(self, scaled: torch.Tensor) -> torch.Tensor:
        """The inverse of `prepare` with `scale`."""
        mean, spread, low, high = self._like(scaled)
        inside = scaled.clamp((low - mean) / spread, (high - mean) / spread)
        tail = (scaled - inside) / _COMPRESSION_WIDTH
        return (inside + _COMPRESSION_WIDTH * tail.abs().expm1().copysign(tail)) * spread + mean

    def _like(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return to_tensor(np.stack(self[:4]), images.device, np.float64).to(images.dtype).unbind()


def without_outliers(images: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return images.masked_fill((images < low) | (images > high), torch.nan)


def standardized(
    images: torch.Tensor,
    mean: torch.Tensor,
    spread: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
) -> torch.Tensor:
    """`Channels.prepare` with `scale`, in a form that can be differentiated and exported."""
    is_missing = images.isnan()
    images = torch.where(is_missing, mean, images)
    inside = images.clamp(low, high)
    excess, width = images - inside, _COMPRESSION_WIDTH * spread
    # A difference of logarithms, since the quotient can overflow.
    tail = ((excess.abs() + width).log() - width.log()) * excess.sign()
    return torch.where(is_missing, 0, (inside - mean) / spread + _COMPRESSION_WIDTH * tail)


class ImageSummary(NamedTuple):
    """For each image of a channel: its extremes, and its mean distance from the channel's mean."""

    least: np.ndarray
    most: np.ndarray
    deviations: np.ndarray
    has_outliers: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, mean: Any, scale: Any, low: Any, high: Any) -> Self:
        least, most = extremes(values)
        farthest = _MOST_DEVIATION * np.minimum(high - low, _USUAL_FENCE_DISTANCE * scale)
        deviations = np.minimum(np.abs(thinned(values) - mean), farthest)
        mean_deviations = np.nansum(deviations, axis=1) / deviations.shape[1]
        return cls(least, most, mean_deviations, (least < low) | (most > high))

    @property
    def peaks(self) -> np.ndarray:
        return np.nan_to_num(np.maximum(-self.least, self.most))

    @property
    def are_in_0_to_1(self) -> np.ndarray:
        return (self.least >= 0) & (self.most <= 1)


def find_channel_axes(images: Samples, data_format: str) -> tuple[int, ...]:
    """The axes that the shape shows to be channels, and any whose lines are in unlike units.

    The shape alone takes many signals for a grey image, and 3x3 pixels of many bands for a strip.
    """
    shape = images.shape[1:]
    axes = channel_axes(shape, data_format)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    if len(others) != 2 or shape[others[0]] == shape[others[1]]:
        return axes
    sample = sample_images(images, _FEWEST_SAMPLED)
    unlike = [axis for axis in others if _has_unlike_lines(by_channel(sample, (axis,)))]
    return tuple(sorted((*axes, *unlike[-1:])))


def measure_channels(
    images: Samples, axes: tuple[int, ...], outliers: str = "compress"
) -> Channels:
    """From a sample of the images, in which `axes` index the channels."""
    sides = images.shape[1:]
    width = [1, *(side for axis, side in enumerate(sides) if axis not in axes)][-1]
    sample = by_channel(sample_images(images), axes)
    peaks: Any = [None] * len(sample)
    if outliers == "keep":
        parts = spans(len(images), rows_per_part(images) // 8)
        each = (by_channel(np.asarray(images[part]), axes) for part in parts)
        peaks = np.hstack([[np.concatenate(extremes(values)) for values in part] for part in each])
    rows = [_measure(values, width, own) for values, own in zip(sample, peaks, strict=True)]
    # A channel that is blank in the sample may show rare events in the other images.
    for part in spans(len(images), rows_per_part(images) // 8):
        if not (blank := [index for index, row in enumerate(rows) if row.low == row.high]):
            break
        channels = by_channel(np.asarray(images[part]), axes)
        for index in blank:
            if (varying := (np.abs(channels[index] - rows[index].mean) > 0).any(axis=1)).any():
                varying[:_FEWEST_SAMPLED] = True
                rows[index] = _measure(channels[index][varying], width, peaks[index])
    shape = [side if axis in axes else 1 for axis, side in enumerate(sides)]
    return Channels(*(np.array(field, float).reshape(shape) for field in zip(*rows, strict=True)))


def sample_images(images: Samples, most: int = _MOST_SAMPLED) -> np.ndarray:
    """A fixed random draw, since a stride could meet only one class."""
    count = min(most, max(_FEWEST_SAMPLED, _SAMPLE_VALUES // math.prod(images.shape[1:])))
    rows = np.random.RandomState(0).permutation(len(images))[:count]
    return np.asarray(images[np.sort(rows)])


def some_slices(planes: np.ndarray) -> Samples:
    """Volumes (n, c, d, h, w) as images of evenly spaced slices, one below the other."""
    if planes.ndim == 4:
        return planes
    _, channels, depth, height, width = planes.shape
    count = np.clip(_SAMPLE_VALUES // (_FEWEST_SAMPLED * height * width), min(depth, 4), depth)
    chosen = ((np.arange(count) + 0.5) * depth / count).astype(int)

    def slices(rows: np.ndarray) -> np.ndarray:
        return np.stack([planes[row][:, chosen] for row in rows]).reshape(
            len(rows), channels, -1, width
        )

    return LazyRows.of(np.arange(len(planes)), slices)


def by_channel(images: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The values as float64 of shape (channels, images, pixels)."""
    moved = np.moveaxis(images, [1 + axis for axis in axes], range(len(axes)))
    n_channels = math.prod(moved.shape[: len(axes)])
    return moved.astype(np.float64, order="C").reshape(n_channels, len(images), -1)


def _has_unlike_lines(lines: np.ndarray) -> bool:
    """Whether two neighbours differ in spread or in offset far more than an image's rows would."""
    known = lines.reshape(len(lines), -1)
    known = known[:, ~np.isnan(known).any(axis=0)]
    if known.shape[1] < _FEWEST_SAMPLED:
        return False
    lower, middle, upper = np.quantile(thinned(known), [0.25, 0.5, 0.75], axis=1)
    spreads = upper - lower
    smaller, larger = np.sort([spreads[:-1], spreads[1:]], axis=0)
    contrasts = np.maximum(larger, np.abs(np.diff(middle)))
    return bool(((smaller > 0) & (contrasts > _LEAST_LINE_CONTRAST * smaller)).any())


def _measure(values: np.ndarray, width: int, peaks: np.ndarray | None) -> Channels:
    """The statistics, as scalars, of one channel (images, pixels) with rows of `width` pixels.

    Given the `peaks` of all the images, the fences hold those of them that may be signal.
    """
    levels, counts = count_levels(values)
    low, high = fences(values.reshape(len(values), -1, width), levels, counts)
    if peaks is not None and low < high:
        low, high = signal_fences(np.union1d(levels, peaks[~np.isnan(peaks)]), low, high)
    mean, scale = low, abs(low) or 1.0
    if low < high:
        inside = slice(levels.searchsorted(low), levels.searchsorted(high, side="right"))
        # In units of the fences' distance, the squares cannot overflow.
        unit = high - low
        positions, shares = (levels[inside] - low) / unit, counts[inside] / counts[inside].sum()
        centre = (shares * positions).sum()
        mean = low + unit * centre
        scale = unit * np.sqrt((shares * (positions - centre) ** 2).sum())
    summary = ImageSummary.of(values, mean, scale, low, high)
    sizes = summary.peaks[summary.peaks > 0] if summary.peaks.any() else 0
    flags = summary.has_outliers, summary.least < 0, summary.are_in_0_to_1
    usual = *np.quantile(sizes, [0.5, 0.02]), np.quantile(summary.deviations, 0.95)
    return Channels._make(
        (mean, scale, low, high, *usual, *np.mean(flags, axis=1), peaks is not None)
    )
