"""Certified upper bounds on the norm of a convolution as it really runs."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .._runtime.memory import require_memory, spans
from ._circulant import Circulant, Ring
from ._dense import Dense
from ._geometry import Axis, Geometry, most_repeats, tensor_product
from ._tensors import constant, gain_at_top, normalize, tile_values

Operator = Circulant | Dense

# Far above the rounding of float64 products and factorisations of any size that fits in memory.
ROUNDING_MARGIN = 1e-9

# Frequencies per step of the filter's length. Between them, the symbol's norm can rise by 0.5%
# per axis when there are 16, and by 0.03% when there are 64.
_POINTS_FOR_ALL_SIZES = 16
_MOST_POINTS = 64

# A circulant is loose where the pixels that padding copies raise it by more than this.
LOOSE_FACTOR = 1.1
# The shorter side up to which a matrix is written out: always, or where a circulant is loose.
_SMALL_SIDE = 256
_LOOSE_SIDE = 1024
_MOST_ENTRIES = 2**24


class Majorant(NamedTuple):
    """An operator whose norm, times `factor`, is at least the layer's."""

    operator: Operator
    factor: float
    is_exact: bool


class Bounds(NamedTuple):
    upper: torch.Tensor
    majorant_norm: torch.Tensor


def choose_majorant(banks: torch.Tensor, geometry: Geometry) -> Majorant:
    """The tightest bound that is cheap. It depends on the shape of a bank alone."""
    _, factors, exact = zip(*map(_enclose, geometry.axes), strict=True)
    if geometry.has_size and not all(exact):
        shape = geometry.matrix_shape(banks)
        loose = math.prod(factors) > LOOSE_FACTOR or any(
            axis.outputs < 2 * axis.taps and not is_exact
            for axis, is_exact in zip(geometry.axes, exact, strict=True)
        )
        longest_side = _LOOSE_SIDE if loose else _SMALL_SIDE
        if min(shape) <= longest_side and math.prod(shape) <= _MOST_ENTRIES:
            return Majorant(Dense(geometry), 1.0, is_exact=True)
    return enclosing_circulant(geometry.axes)


def enclosing_circulant(axes: Sequence[Axis]) -> Majorant:
    rings, factors, exact = zip(*map(_enclose, axes), strict=True)
    return Majorant(Circulant(rings), math.prod(factors), all(exact))


def certify(banks: torch.Tensor, geometry: Geometry, majorant: Majorant) -> Bounds:
    """Bound the norm of each float64 bank from above. Differentiable."""
    banks, scales = normalize(banks * constant(geometry.live_taps(), banks))
    copies = constant(tensor_product(_copies(axis)[1] for axis in geometry.axes), banks)
    operator = majorant.operator
    norms = torch.cat([operator.norm(banks[tile]) for tile in bank_tiles(operator, banks)])
    upper = majorant.factor * norms
    if majorant.factor > 1:
        # Near an identity, the norms of the taps add up to less than the factor allows for.
        taps = banks.movedim(3, 1).flatten(0, 1)
        tap_norms = gain_at_top(taps if taps.shape[1] >= taps.shape[2] else taps.mT)
        upper = torch.minimum(upper, tap_norms.view(len(banks), -1) @ copies.sqrt())
    upper = torch.minimum(upper * (1 + ROUNDING_MARGIN), _absolute_sums_bound(banks, copies))
    return Bounds(upper * scales, norms * scales)


def bank_tiles(operator: Operator, banks: torch.Tensor, n_results: int = 0) -> list[slice]:
    """Runs of banks to work on together. Refuses a bank that does not fit in memory."""
    n_values = operator.values_per_bank(banks) + n_results
    require_memory(
        4 * 8 * n_values,
        banks.device,
        f"Working on a filter bank of {banks.shape[1]:,} by {banks.shape[2]:,} channels",
        "Use a device with more memory.",
    )
    return spans(len(banks), tile_values(banks.device) // n_values)


def _enclose(axis: Axis) -> tuple[Ring, float, bool]:
    """A ring whose circulant bounds the axis, the factor it needs, and whether it is exact."""
    offsets, stride = axis.offsets, axis.stride
    # The symbol of a dilated filter is that of the plain one, at multiples of the frequency.
    period = math.gcd(*(offsets // stride)) or 1
    degree = int(offsets[-1] // stride // period)
    factor = 1.0 if _is_part_of_circulant(axis) else math.sqrt(_copies(axis)[0])

    if axis.size is not None:
        if axis.mode == "circular" and axis.reads_padding and _is_part_of_circulant(axis):
            points, is_exact = axis.size // stride, axis.is_periodic
        elif axis.outputs == 1:
            # Every tap is then a phase of its own, and the symbol is the reshaped weight.
            return Ring(offsets, axis.extent, 1), factor, factor == 1
        else:
            # The ring is long enough that no tap reaches round it into the image.
            length = max(axis.span, axis.size) if axis.mode != "zeros" else _zero_ring_length(axis)
            points = period * math.ceil(max(length / stride, axis.outputs) / period)
            is_exact = degree == 0 and not axis.reads_padding
        if degree == 0 or points // math.gcd(points, period) <= _MOST_POINTS * degree:
            return Ring(offsets, stride, points), factor, is_exact

    # Bernstein's inequality bounds the symbol everywhere, and so the norm at every size.
    per_step = _POINTS_FOR_ALL_SIZES if axis.size is None else _MOST_POINTS
    rise = 1 / math.cos(math.pi / (2 * per_step)) if degree else 1.0
    return Ring(offsets, stride, max(1, per_step * degree * period)), factor * rise, False


def _zero_ring_length(axis: Axis) -> int:
    return max(axis.inputs + axis.before, axis.span - axis.before)


def _is_part_of_circulant(axis: Axis) -> bool:
    """Whether the axis's matrix is some rows and columns of a circulant's, at every size meant."""
    if axis.mode != "circular":
        return axis.mode == "zeros"
    return all(
        tried.inputs % tried.stride == 0 and tried.stride * tried.outputs <= tried.inputs
        for tried in axis.sizes_to_try()
    )


@lru_cache(maxsize=256)
def _copies(axis: Axis) -> tuple[int, np.ndarray]:
    """How often one pixel can occur in the padded input, and how often each tap can read one."""
    in_padding, by_tap = 1, np.ones(axis.taps)
    for tried in axis.sizes_to_try() if axis.mode != "zeros" else []:
        in_padding = max(in_padding, most_repeats(tried.padded_sources()))
        by_tap = np.maximum(by_tap, [most_repeats(row) for row in tried.sources()])
    return in_padding, by_tap


def _absolute_sums_bound(banks: torch.Tensor, copies: torch.Tensor) -> torch.Tensor:
    """The root of the largest row sum times the largest column sum, for normalised banks."""
    sizes = banks.abs()
    product = sizes.sum(dim=(2, 3)).amax(dim=1) * (sizes.sum(dim=1) @ copies).amax(dim=1)
    # At 1, no sum had two terms to round. An identity thus meets a cap of exactly 1.
    bound = product.clamp(min=1).sqrt()
    return torch.where(product > 1, bound * (1 + ROUNDING_MARGIN), bound)
