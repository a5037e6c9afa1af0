"""Which input pixel each tap of a convolution reads, for each output pixel."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch

PADDING_MODES = ("zeros", "circular", "reflect", "replicate")
_MOST_SIZES_TO_TRY = 2**15


@dataclass(frozen=True)
class Axis:
    """Output i is the sum over taps j of K[j] x[stride * i + dilation * j - before].

    A size of None stands for every size. Only `sizes_to_try` and `extent` work without one.
    Padding of none of torch's modes has the mode "listed", and its `padded_sources` in `listed`.
    """

    size: int | None
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    mode: str = "zeros"
    listed: tuple[int, ...] = ()

    @property
    def extent(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def inputs(self) -> int:
        assert self.size is not None
        return self.size

    @property
    def outputs(self) -> int:
        return (self.inputs + self.before + self.after - self.extent) // self.stride + 1

    @property
    def span(self) -> int:
        """The length of the padded input, up to the last pixel that is read."""
        return self.stride * (self.outputs - 1) + self.extent

    @property
    def offsets(self) -> np.ndarray:
        return self.dilation * np.arange(self.taps)

    @property
    def can_run(self) -> bool:
        reflects_too_far = self.mode == "reflect" and max(self.before, self.after) >= self.inputs
        return self.inputs > 0 and self.outputs > 0 and not reflects_too_far

    @property
    def reads_padding(self) -> bool:
        return self.before > 0 or self.span > self.inputs

    @property
    def is_periodic(self) -> bool:
        """Whether the convolution is a circulant, but for input pixels that it never reads."""
        if self.mode == "circular" and self.stride * self.outputs == self.inputs:
            return True
        fills_grid = self.outputs == math.ceil(self.inputs / self.stride)
        return fills_grid and self.extent <= self.stride and not self.reads_padding

    def padded_sources(self) -> np.ndarray:
        """The input pixel at each place of the padded input, or -1 for a zero."""
        if self.mode == "listed":
            return np.array(self.listed)
        places, n = np.arange(self.span) - self.before, self.inputs
        if self.mode == "circular":
            return places % n
        if self.mode == "replicate":
            return places.clip(0, n - 1)
        if self.mode == "reflect":
            return n - 1 - abs(n - 1 - abs(places))
        return np.where((places >= 0) & (places < n), places, -1)

    def sources(self) -> np.ndarray:
        """The input pixel that each tap reads for each output, or -1: (taps, outputs)."""
        return self.padded_sources()[self.offsets[:, None] + self.stride * np.arange(self.outputs)]

    def reading(self, sources: np.ndarray, start: int) -> "Axis":
        """This zero-padded axis, on an input that is itself an image with padding round it.

        `sources` has the image's pixel, or -1, at each place. The image begins at `start`.
        """
        size = int(sources.max()) + 1
        after = self.after + len(sources) - start - size
        wider = replace(self, size=size, before=self.before + start, after=after)
        listed = np.pad(sources, (self.before, self.after), constant_values=-1)[: self.span]
        for mode in PADDING_MODES:
            named = replace(wider, mode=mode)
            if named.can_run and np.array_equal(named.padded_sources(), listed):
                return named
        return replace(wider, mode="listed", listed=tuple(listed.tolist()))

    def live_taps(self) -> np.ndarray:
        """Which taps ever meet the image. The others of a large filter have no effect."""
        if self.mode == "listed":
            return self.sources().max(axis=1) >= 0
        if self.size is None or self.mode != "zeros":
            return np.ones(self.taps, bool)
        starts = self.offsets - self.before
        first_output_inside = np.maximum(0, -(starts // self.stride))
        return (first_output_inside < self.outputs) & (
            starts + self.stride * first_output_inside < self.size
        )

    def sizes_to_try(self) -> list["Axis"]:
        """Small sizes at which the two borders meet in every way that they do at this size."""
        settled = 2 * (self.before + abs(self.after) + self.extent + self.stride)
        if self.mode == "listed":
            return [self]
        if self.size is None:
            if settled > _MOST_SIZES_TO_TRY:
                raise ValueError(
                    f"With padding_mode={self.mode!r}, a filter that spans {self.extent:,} pixels "
                    "is too long for a bound at every size. Give an input_size."
                )
            sizes: Iterable[int] = range(1, settled + 1)
        else:
            sizes = [min(self.size, settled + self.size % self.stride - settled % self.stride)]
        return [axis for size in sizes if (axis := replace(self, size=size)).can_run]


@dataclass(frozen=True)
class Geometry:
    """A convolution, or the one whose transpose a layer is: the two have one spectrum."""

    axes: tuple[Axis, ...]
    groups: int = 1

    @property
    def has_size(self) -> bool:
        return self.axes[0].size is not None

    @property
    def is_periodic(self) -> bool:
        return all(axis.is_periodic for axis in self.axes)

    def at_some_size(self) -> "Geometry":
        """Itself or, if it stands for every size, at one that is a few filters long."""
        if self.has_size:
            return self
        axes = (replace(a, size=4 * (a.extent + a.before + a.stride)) for a in self.axes)
        return replace(self, axes=tuple(axes))

    def split(self, filters: torch.Tensor) -> torch.Tensor:
        """Filters (n, c_out, c_in, ...) as banks (n * groups, c_out / groups, c_in, taps).

        A layer's groups are independent operators, so all the mathematics works on banks.
        """
        n_filters, c_out, c_in = filters.shape[:3]
        return filters.reshape(n_filters * self.groups, c_out // self.groups, c_in, -1)

    def matrix_shape(self, banks: torch.Tensor) -> tuple[int, int]:
        return (
            banks.shape[1] * math.prod(axis.outputs for axis in self.axes),
            banks.shape[2] * math.prod(axis.inputs for axis in self.axes),
        )

    def live_taps(self) -> np.ndarray:
        return tensor_product(axis.live_taps() for axis in self.axes)


def most_repeats(sources: np.ndarray) -> int:
    """How often one pixel is read, at most. -1 is no pixel."""
    return int(np.bincount(sources[sources >= 0]).max(initial=0))


def tensor_product(factors: Iterable[np.ndarray]) -> np.ndarray:
    """Join a vector or a matrix per axis into one over all axes, in row-major order."""
    return reduce(np.kron, factors)


def flat_indices(indices: Iterable[np.ndarray], lengths: Iterable[int]) -> np.ndarray:
    """The row-major index of every combination of one index per axis."""
    return np.ravel_multi_index(np.ix_(*indices), tuple(lengths)).ravel()


# A matrix is the convolution with one tap, on one pixel.
MATRIX = Geometry((Axis(size=1, taps=1),))
