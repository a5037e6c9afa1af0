"""The compiled core of the fused CPU path.

A vector holds one pixel of LANES images, so every layer, however narrow, runs at full vector width
with scalar weights. A few networks at a time go through all their layers while the activations
stay in cache. These live in one flat arena, as planes of vectors with a border of zeros.

Numba's vectoriser does not keep sums in registers across a loop, so the innermost tile is written
as LLVM instructions.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from .._common.compiled import entry_point
from .._common.vectors import LANES, LLVM_VECTOR, broadcast, everywhere, load, store

# The registers to spend on sums: half of those there are.
_SUMS = 16 if LANES == 16 else 8

# A tile is two rows high, so that it can be pooled in registers, and at most this wide.
TILE_ROWS = 2
TILE_COLUMNS = 4

# The first layers of several networks read the same image, so they run as one wider layer.
NETWORKS_PER_STEP = 4

# A set of planes in the arena. Offsets count vectors, and `start` is the corner of the border.
PLANES = np.dtype([(name, np.intp) for name in ("start", "pitch", "area", "height", "width")])
# A layer's filters in the flat array of weights, as (network, c_out, c_in, 3, 3) from `start`.
FILTERS = np.dtype([(name, np.intp) for name in ("start", "c_in", "c_out", "pooled")])

# Sums for pixels past the image's edge start at -inf, and the ReLU makes them the border's zeros.
_FIRST_SUMS = np.repeat(np.array([0, -np.inf], np.float32), TILE_COLUMNS)


class _Instructions:
    """Vector instructions, emitted into the function that Numba is building."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def offset(self, pointer: Any, count: Any, stride: Any = 1) -> Any:
        count, stride = (cgutils.intp_t(n) if isinstance(n, int) else n for n in (count, stride))
        return self.builder.gep(pointer, [self.builder.mul(count, stride)], inbounds=True)

    def vectors(self, pointer: Any, start: Any) -> Any:
        return self.offset(self.builder.bitcast(pointer, LLVM_VECTOR.as_pointer()), start)

    def load(self, pointer: Any) -> Any:
        return self.builder.load(pointer, align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, pointer, align=4)

    def broadcast(self, pointer: Any) -> Any:
        return broadcast(self.builder, self.load(pointer))

    def multiply_add(self, a: Any, b: Any, total: Any) -> None:
        term = self.builder.fmul(a, b, flags=["contract"])
        self.store(self.builder.fadd(term, self.load(total), flags=["contract"]), total)

    def relu(self, value: Any) -> Any:
        zeros = LLVM_VECTOR(None)
        return self.builder.select(self.builder.fcmp_ordered(">", value, zeros), value, zeros)


def _make_tile(n_channels: int, n_columns: int, pooled: bool) -> Any:
    """Convolution, ReLU and pooling of a few pixels and output channels, all in registers."""
    pixels = list(product(range(TILE_ROWS), range(n_columns)))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        do = _Instructions(builder)
        arena, weights, first_sums = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], arguments, strict=False)
        )
        source, target, filters, edges = (cgutils.unpack_tuple(builder, t) for t in arguments[3:])
        source_at, source_pitch, source_area = source
        target_at, target_pitch, target_area = target
        filters_at, c_in, last_channel = filters

        # A tile that reaches past the last output channel computes that channel again.
        channels = [
            builder.select(builder.icmp_signed("<", n, last_channel), n, last_channel)
            for n in map(cgutils.intp_t, range(n_channels))
        ]
        banks = [
            do.offset(do.offset(weights, filters_at), builder.mul(channel, c_in), 9)
            for channel in channels
        ]
        sums = {
            (out, y, x): cgutils.alloca_once_value(
                builder, do.broadcast(do.offset(do.offset(first_sums, edges[y]), x))
            )
            for out in range(n_channels)
            for y, x in pixels
        }

        with cgutils.for_range(builder, c_in) as loop:
            plane = do.offset(do.vectors(arena, source_at), loop.index, source_area)
            for dy, dx, out in product(range(3), range(3), range(n_channels)):
                weight = do.broadcast(do.offset(do.offset(banks[out], loop.index, 9), 3 * dy + dx))
                for y, x in pixels:
                    pixel = do.load(do.offset(do.offset(plane, y + dy, source_pitch), x + dx))
                    do.multiply_add(weight, pixel, sums[out, y, x])

        for out, channel in enumerate(channels):
            results: dict[tuple[int, int], Any] = {}
            for y, x in pixels:
                place = (y // 2, x // 2) if pooled else (y, x)
                value = do.relu(do.load(sums[out, y, x]))
                results[place] = builder.fadd(results[place], value) if place in results else value
            plane = do.offset(do.vectors(arena, target_at), channel, target_area)
            for (y, x), value in results.items():
                do.store(value, do.offset(do.offset(plane, y, target_pitch), x))

    @intrinsic
    def tile(
        typing: Any,
        arena: Any,
        weights: Any,
        first_sums: Any,
        source: Any,
        target: Any,
        filters: Any,
        edges: Any,
    ) -> Any:
        return types.void(arena, weights, first_sums, source, target, filters, edges), emit

    return tile


def _make_layer(n_channels: int, pooled: bool) -> Callable[..., None]:
    """A whole layer, in tiles of `n_channels` output channels."""
    n_columns = _SUMS // (TILE_ROWS * n_channels)
    tile = _make_tile(n_channels, n_columns, pooled)
    shrink = 2 if pooled else 1

    @numba.njit(no_cpython_wrapper=True)
    def layer(arena: Any, weights: Any, source: Any, target: Any, job: Any) -> None:
        source_start, filters_start, c_in, c_out = job
        height, width, source_pitch, source_area = (
            source.height,
            source.width,
            source.pitch,
            source.area,
        )
        target_start, target_pitch, target_area = target.start, target.pitch, target.area
        for y in range(0, height, TILE_ROWS):
            for x in range(0, width, n_columns):
                edge = max(0, TILE_COLUMNS - (width - x))
                edges = (edge, edge if y + 1 < height else TILE_COLUMNS)
                source_at = source_start + y * source_pitch + x
                target_at = target_start + (y // shrink + 1) * target_pitch + x // shrink + 1
                for out in range(0, c_out, n_channels):
                    tile(
                        arena,
                        weights,
                        _FIRST_SUMS,
                        (source_at, source_pitch, source_area),
                        (target_at + out * target_area, target_pitch, target_area),
                        (filters_start + out * c_in * 9, c_in, c_out - out - 1),
                        edges,
                    )

    return layer


_NARROW, _WIDE = _SUMS // 8, _SUMS // 4
_narrow, _narrow_pooled = _make_layer(_NARROW, False), _make_layer(_NARROW, True)
_wide, _wide_pooled = _make_layer(_WIDE, False), _make_layer(_WIDE, True)


@numba.njit(no_cpython_wrapper=True)
def _convolve(
    arena: Any, weights: Any, source: Any, target: Any, filters: Any, start: int, networks: Any
) -> None:
    """One layer of the networks (first, count), on the planes that begin at `start`."""
    first, count = networks
    filters_start = filters.start + first * filters.c_out * filters.c_in * 9
    job = (start, filters_start, filters.c_in, filters.c_out * count)
    if filters.c_out * count <= _NARROW:
        if filters.pooled:
            _narrow_pooled(arena, weights, source, target, job)
        else:
            _narrow(arena, weights, source, target, job)
    elif filters.pooled:
        _wide_pooled(arena, weights, source, target, job)
    else:
        _wide(arena, weights, source, target, job)


@numba.njit(no_cpython_wrapper=True)
def _load_images(images: Any, arena: Any, planes: Any) -> None:
    count, channels, height, width = images.shape
    for channel in range(channels):
        for y in range(height):
            row = planes.start + channel * planes.area + (y + 1) * planes.pitch + 1
            for lane in range(count):
                for x in range(width):
                    arena[(row + x) * LANES + lane] = images[lane, channel, y, x]


@numba.njit(no_cpython_wrapper=True)
def _sum_planes(
    arena: Any, planes: Any, start: int, total: Any, outputs: Any, network: int
) -> None:
    count, _, channels = outputs.shape
    for channel in range(channels):
        sums = everywhere(0)
        for y in range(planes.height):
            row = start + channel * planes.area + (y + 1) * planes.pitch + 1
            for x in range(planes.width):
                sums = sums + load(arena, (row + x) * LANES)
        store(total, 0, sums)
        for lane in range(count):
            outputs[lane, network, channel] = total[lane]


@entry_point
def run_lanes(
    images: np.ndarray,
    weights: np.ndarray,
    filters: Any,
    planes: Any,
    arena: np.ndarray,
    outputs: np.ndarray,
    first_network: int,
    end_network: int,
) -> None:
    """Run a range of networks on at most LANES images. Layer i maps planes[i] to planes[i + 1]."""
    total = np.empty(LANES, np.float32)
    _load_images(images, arena, planes[0])
    for first in range(first_network, end_network, NETWORKS_PER_STEP):
        count = min(NETWORKS_PER_STEP, end_network - first)
        _convolve(arena, weights, planes[0], planes[1], filters[0], planes[0].start, (first, count))
        for network in range(first, first + count):
            start = planes[1].start + (network - first) * filters[0].c_out * planes[1].area
            for depth in range(1, len(filters)):
                source, target = planes[depth], planes[depth + 1]
                _convolve(
                    arena, weights, source, target, filters[depth], start, (network, np.intp(1))
                )
                start = target.start
            _sum_planes(arena, planes[-1], start, total, outputs, network)
