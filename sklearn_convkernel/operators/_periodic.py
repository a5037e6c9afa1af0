"""The two circulants that stand in for a convolution, and how far their spectra can be off.

By Wielandt and Hoffman, two spectra differ by no more than the matrices do in Frobenius norm.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from ._circulant import Circulant, Ring
from ._dense import entries, tap_overlaps
from ._geometry import Axis, Geometry, tensor_product
from ._tensors import constant, inner


class _Diagonals(NamedTuple):
    """The share of each tap that goes to each cyclic diagonal of a ring: (taps, diagonals)."""

    ring: Ring
    plain: np.ndarray
    optimal: np.ndarray


class Periodic:
    """The periodic convolution, or Chan's circulant, which is the nearest to the true operator."""

    def __init__(self, geometry: Geometry, optimal: bool) -> None:
        self.geometry, self.optimal = geometry, optimal
        self.diagonals = [_diagonals(axis) for axis in geometry.axes]
        self.circulant = Circulant([diagonals.ring for diagonals in self.diagonals])
        self.n_points = math.prod(diagonals.ring.points for diagonals in self.diagonals)

    def taps(self, banks: torch.Tensor) -> torch.Tensor:
        """The banks of the circulant."""
        return self._mix(banks, [d.optimal if self.optimal else d.plain for d in self.diagonals])

    def squared_distances(self, banks: torch.Tensor) -> torch.Tensor:
        """The squared Frobenius distance of each bank's circulant from its true operator."""
        if self.geometry.is_periodic:
            return banks.new_zeros(len(banks))
        nearest = self._mix(banks, [d.optimal for d in self.diagonals])
        beyond = self.taps(banks) - nearest
        to_nearest = squared_norms(banks, self.geometry) - self.n_points * inner(nearest, nearest)
        return to_nearest.clamp(min=0) + self.n_points * inner(beyond, beyond)

    def worst_relative_distance(self) -> float:
        """A bound on the distance over the true operator's norm that holds for every filter."""
        if self.geometry.is_periodic:
            return 0.0
        least_share = 1.0
        for axis, (ring, plain, optimal) in zip(self.geometry.axes, self.diagonals, strict=True):
            # The formula needs each tap to fill a part of one diagonal, which is its own.
            apart = plain.sum(axis=0).max() == 1 and axis.outputs <= ring.points
            on_own = apart and not optimal[plain == 0].any()
            least_share *= optimal.sum(axis=1).min() if on_own else 0
        if self.optimal:
            return math.sqrt(1 - least_share)
        return math.sqrt(1 / least_share - 1) if least_share else math.inf

    def _mix(self, banks: torch.Tensor, shares: list[np.ndarray]) -> torch.Tensor:
        return banks @ constant(tensor_product(shares), banks)


def squared_norms(banks: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The squared Frobenius norm of each bank's true operator."""
    overlaps = tensor_product(map(tap_overlaps, geometry.axes))
    return inner(banks @ constant(overlaps, banks), banks).clamp(min=0)


def ring_points(axis: Axis) -> int:
    """A stride that does not divide the size gets the next size that it does."""
    return math.ceil(axis.inputs / axis.stride)


def _diagonals(axis: Axis) -> _Diagonals:
    points = ring_points(axis)
    length = axis.stride * points
    taps, outputs, inputs = entries(axis)
    on_ring = outputs < points
    met = (inputs - axis.stride * outputs + axis.before)[on_ring] % length
    offsets, places = np.unique(np.concatenate([axis.offsets % length, met]), return_inverse=True)
    plain, optimal = np.zeros((2, axis.taps, len(offsets)))
    plain[np.arange(axis.taps), places[: axis.taps]] = 1
    np.add.at(optimal, (taps[on_ring], places[axis.taps :]), 1)
    return _Diagonals(Ring(offsets, axis.stride, points), plain, optimal / points)
