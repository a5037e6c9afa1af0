"""The rules of the operations that are not linear. `_linear_rules` says what a rule is."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch

from ..recording import Operation, Value
from ._linear_rules import Rule, Weighted


@dataclass
class Activation(Rule):
    operand: Value
    slopes: torch.Tensor

    def pull(self, weights: torch.Tensor) -> Weighted:
        return [(self.operand, (weights * self.slopes.square()).sum_to_size(self.operand.shape))]


@dataclass
class Slicewise(Rule):
    """A map of each slice along `axes`, with Lipschitz constant 1, and then a gain per element."""

    operand: Value
    axes: tuple[int, ...]
    gains: torch.Tensor | float = 1.0

    def pull(self, weights: torch.Tensor) -> Weighted:
        weights = weights * self.gains**2
        if not self.operand.shape:
            return [(self.operand, weights.max())]
        if weights.ndim < len(self.operand.shape):
            shape = [1 if axis in self.axes else n for axis, n in enumerate(self.operand.shape)]
            weights = weights.reshape(shape)
        return [(self.operand, weights.amax(dim=self.axes, keepdim=True))]


@dataclass
class Extreme(Rule):
    """A maximum or a minimum: of two tensors, or as `over_slices` says.

    Both of the same `candidates` are entries of their sorted list, and sorting has Lipschitz
    constant 1. So the pair needs only the larger of its two weights, which makes MaxMin exact.
    """

    operands: list[Value]
    is_maximum: bool
    over_slices: Slicewise | None = None

    @property
    def candidates(self) -> Hashable:
        axes = self.over_slices.axes if self.over_slices else ()
        n_candidates = len(self.operands) * math.prod(self.operands[0].shape[a] for a in axes)
        return (frozenset(self.operands), axes) if n_candidates > 1 else object()

    def pull(self, weights: torch.Tensor) -> Weighted:
        if self.over_slices:
            return self.over_slices.pull(weights)
        return [(value, weights.sum_to_size(value.shape)) for value in self.operands]


@dataclass
class MaxPool(Rule):
    """A window's maximum moves no more than its elements: each takes its windows' weights."""

    operation: Operation

    def pull(self, weights: torch.Tensor) -> Weighted:
        [images] = self.operation.varying
        n_axes = 3 if "3d" in self.operation.name else 2
        for axis in range(-n_axes, 0):
            windows, pixels = map(
                torch.from_numpy, self._members(axis, images.shape[axis], weights.shape[axis])
            )
            shape = list(weights.shape)
            shape[axis] = images.shape[axis]
            spread = weights.index_select(axis, windows)
            weights = weights.new_zeros(shape).index_add_(axis, pixels, spread)
        return [(images, weights)]

    def _members(self, axis: int, n_pixels: int, n_windows: int) -> tuple[np.ndarray, np.ndarray]:
        """Every pair of a window and a pixel in it, along one axis."""
        arguments, windows = self.operation.arguments, np.arange(n_windows)[:, None]
        if "output_size" in arguments:
            starts, ends = (
                windows * n_pixels // n_windows,
                -((windows + 1) * -n_pixels // n_windows),
            )
            pixels = starts + np.arange((ends - starts).max())
            is_member = pixels < ends
        else:
            settings = arguments | {"stride": arguments["stride"] or arguments["kernel_size"]}
            side, stride, padding, dilation = (
                np.resize(settings[name], 3 if "3d" in self.operation.name else 2)[axis]
                for name in ("kernel_size", "stride", "padding", "dilation")
            )
            pixels = windows * stride - padding + dilation * np.arange(side)
            is_member = (pixels >= 0) & (pixels < n_pixels)
        return np.broadcast_to(windows, pixels.shape)[is_member], pixels[is_member]
