"""A tight certificate for reflect and replicate padding, which takes the borders on their own.

Along one axis, let G be the layer's A^T A, G' that of the same filter on an endless line, and X a
diagonal window that rises from 0 at each border to 1. Then

    G = X G' X  +  (G - X G' X)      and      g I = h X^2  +  (g I - h X^2),

and G - X G' X is one small block at each end. Multiplying out over the axes leaves the inside, the
edges and the corners. With s a bound on the endless convolution and h >= 1, the inside is under
s^2 times its share of the identity. A Cholesky factorisation shows the same of each corner, and of
each edge at each frequency along it. The shares add up, so the squared norm is at most s^2 g^axes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from .._runtime.memory import spans
from ._certificate import LOOSE_FACTOR, ROUNDING_MARGIN, Majorant, bank_tiles, enclosing_circulant
from ._geometry import Axis, Geometry
from ._tensors import constant, normalize, per_bank, tile_values

# The factor between the values of g that are tried, and h as a power of g.
_STEP = 1.005
_INSIDE_POWER = 0.3
# A border's depth in reaches of the filter, with the most work for which it is used. Work is the
# sum of the cubes of the matrices' sides.
_MOST_WORK = {5: 2**31, 4: 2**34, 3: 2**38}
_MOST_POINTS = 2**12
_MOST_READS = 2**11
# Where the window leaves 0, in reaches. It and h decide only how tight the bound is.
_START = 0.5


class _Part(NamedTuple):
    """Of one axis: its share of G for each pair of taps, and X^2 if it is an end."""

    pairs: np.ndarray
    window: np.ndarray | None

    def share(self, g: torch.Tensor) -> torch.Tensor:
        h = g[:, None] ** _INSIDE_POWER
        if self.window is None:
            return h.expand(-1, self.pairs.shape[-1])
        return g[:, None] - h * constant(self.window, g)


def border_depth(banks: torch.Tensor, geometry: Geometry, majorant: Majorant) -> int | None:
    """None where this certificate is needless, does not apply or would take too long."""
    axes = geometry.axes
    if majorant.factor <= LOOSE_FACTOR or not geometry.has_size or len(axes) > 2:
        return None
    if not {axis.mode for axis in axes} <= {"zeros", "reflect", "replicate"}:
        return None
    if len(axes) == 2 and max(map(_points, axes)) > _MOST_POINTS:
        return None
    for depth, most_work in _MOST_WORK.items():
        ends = [2 * (depth * _reach(axis)) ** 3 for axis in axes]
        # Half the frequencies, each with four times the work of a real matrix.
        insides = [2 * _points(axis) * axis.stride**3 for axis in axes]
        work = math.prod(map(sum, zip(ends, insides, strict=True))) - math.prod(insides)
        fits = all(
            depth * _reach(axis) <= min(axis.inputs / 2, _MOST_READS / axis.taps) for axis in axes
        )
        if fits and geometry.groups * banks.shape[2] ** 3 * work <= most_work:
            return depth
    return None


def bound_by_borders(
    certificates: torch.Tensor, banks: torch.Tensor, geometry: Geometry, depth: int
) -> torch.Tensor:
    """The least of each float64 bank's certificate and this one."""
    banks, scales = normalize(banks)
    operator, factor, _ = enclosing_circulant([_endless(axis) for axis in geometry.axes])
    norms = factor * torch.cat([operator.norm(banks[tile]) for tile in bank_tiles(operator, banks)])
    side = banks.shape[2] * math.prod(depth * _reach(axis) for axis in geometry.axes)
    power, units = len(geometry.axes) / 2, torch.where(norms > 0, norms, 1)
    useless = (certificates / scales / units) ** (1 / power)
    g = torch.cat(
        [
            _least_level(banks[tile] / per_bank(units[tile]), geometry, depth, useless[tile])
            for tile in spans(len(banks), tile_values(banks.device) // side**2)
        ]
    )
    bounds = norms * scales * g**power * (1 + ROUNDING_MARGIN)
    return torch.where(g < useless, bounds.minimum(certificates), certificates)


def _least_level(
    banks: torch.Tensor, geometry: Geometry, depth: int, useless: torch.Tensor
) -> torch.Tensor:
    """Each bank's g, for s = 1. A larger g has larger shares, so what has passed stays passed."""
    g = torch.full_like(useless, _STEP)
    taps = [axis.taps for axis in geometry.axes]
    grams = torch.einsum("boit,boju->bijtu", banks, banks)
    for parts in _edges_and_corners(geometry, depth):
        if (g >= useless).all():
            break
        negated = _matrices(grams, taps, parts).neg_()
        diagonals = negated.diagonal(dim1=1, dim2=2)
        own = diagonals.clone()
        while True:
            shares = g.new_ones(len(g), banks.shape[2])
            for part in parts:
                shares = (shares[:, :, None] * part.share(g)[:, None]).flatten(1)
            diagonals.copy_(own + shares)
            fails = (torch.linalg.cholesky_ex(negated, upper=True).info > 0) & (g < useless)
            if not fails.any():
                break
            g = torch.where(fails, g * _STEP, g)
    return g


def _matrices(grams: torch.Tensor, taps: list[int], parts: tuple[_Part, ...]) -> torch.Tensor:
    """The sum, over the pairs of taps, of the Kronecker product of the channels and the parts."""
    if any(np.iscomplexobj(part.pairs) for part in parts):
        grams = grams.to(torch.complex128)
    for n_taps, part in zip(taps, parts, strict=True):
        grams = grams.unflatten(4, (n_taps, -1)).unflatten(3, (n_taps, -1))
        grams = torch.einsum("bijtruv,tupq->bipjqrv", grams, constant(part.pairs, grams))
        grams = grams.flatten(3, 4).flatten(1, 2)
    return grams[..., 0, 0]


def _edges_and_corners(geometry: Geometry, depth: int) -> Iterator[tuple[_Part, ...]]:
    """The edges come first, since they raise g more cheaply."""
    ends = [_ends(axis, depth) for axis in geometry.axes]
    if len(ends) == 2:
        yield from product(ends[0], _frequencies(geometry.axes[1]))
        yield from product(_frequencies(geometry.axes[0]), ends[1])
    yield from product(*ends)


def _ends(axis: Axis, depth: int) -> list[_Part]:
    reach, endless = _reach(axis), _endless(axis)
    places = np.arange(depth * reach)
    # The window is 1 for a whole reach, so no pixel under 1 meets one outside the block.
    rise = (places / reach - _START) / (depth - 1 - _START)
    window = np.sin(np.pi / 2 * rise.clip(0, 1))
    return [
        _Part(_pairs(axis, pixels) - _pairs(endless, pixels) * np.outer(window, window), window**2)
        for pixels in (places, axis.inputs - 1 - places)
    ]


def _pairs(axis: Axis, pixels: np.ndarray) -> np.ndarray:
    """How many outputs read one pixel with one tap, and another with another."""
    sources = axis.sources()
    reads = (sources[:, np.isin(sources, pixels).any(axis=0), None] == pixels).astype(float)
    return np.einsum("top,uoq->tupq", reads, reads, optimize=True)


def _frequencies(axis: Axis) -> list[_Part]:
    """G' on a ring that no tap reaches round. The other frequencies are these ones' conjugates."""
    shifts, phases = np.divmod(axis.offsets, axis.stride)
    angles = 2 * np.pi * np.fft.rfftfreq(_points(axis))
    symbols = np.exp(1j * np.outer(angles, shifts))[..., None] * np.eye(axis.stride)[phases]
    return [_Part(np.einsum("tp,uq->tupq", symbol.conj(), symbol), None) for symbol in symbols]


def _endless(axis: Axis) -> Axis:
    """With zeros round the image, and every output on the stride's grid that meets it."""
    before = axis.before + axis.stride * math.ceil(axis.extent / axis.stride)
    return replace(axis, mode="zeros", before=before, after=axis.extent)


def _points(axis: Axis) -> int:
    return math.ceil((axis.inputs + axis.extent) / axis.stride)


def _reach(axis: Axis) -> int:
    return max(axis.extent - 1, axis.before, abs(axis.after), 1)
