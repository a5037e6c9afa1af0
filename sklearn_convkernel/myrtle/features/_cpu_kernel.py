"""The compiled core of the fused CPU path.

A vector holds one pixel of LANES images, so every layer, however narrow, runs at full vector width
with scalar weights. A few networks at a time go through all their layers while the activations
stay in cache. These live in one flat arena, as planes of vectors with a border of zeros.

Given weights of shape (n, LANES), the same code runs one image with a network in each lane.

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

from ..._runtime.compiled import entry_point
from ..._runtime.vectors import (
    LANES,
    LLVM_VECTOR,
    broadcast,
    everywhere,
    load,
    load_everywhere,
    maximum,
    store,
)

# The registers to spend on sums: half of those there are.
_SUMS = 16 if LANES == 16 else 8

# A tile is two rows high, so that it can be pooled in registers, and at most this wide.
TILE_ROWS = 2
TILE_COLUMNS = 4

# The first layers of several networks read the same image, so they run as one wider layer.
NETWORKS_PER_STEP = 4

# A set of planes in the arena. Offsets count vectors, and `start` is the corner of the border.
PLANES = np.dtype([(name, np.intp) for name in ("start", "pitch", "area", "height", "width")])
# A layer in the flat array of weights: filters (network, c_out, c_in, 3, 3) from `start`, and
# offsets (network, c_out) from `offsets`.
_FIELDS = "start", "offsets", "c_in", "c_out", "pooled", "blurred", "step"
FILTERS = np.dtype([(name, np.intp) for name in _FIELDS])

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

    def zero_up_to(self, value: Any, floor: float) -> Any:
        is_above = self.builder.fcmp_ordered(">", value, LLVM_VECTOR([floor] * LANES))
        return self.builder.select(is_above, value, LLVM_VECTOR(None))


def _make_tile(n_channels: int, n_columns: int, pooled: bool, floor: float, step: int) -> Any:
    """Convolution, ReLU and pooling of a few pixels and output channels, all in registers."""
    pixels = list(product(range(TILE_ROWS), range(n_columns)))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        do = _Instructions(builder)
        arena, weights, first_sums = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:3], arguments, strict=False)
        )
        source, target, filters, edges = (cgutils.unpack_tuple(builder, t) for t in arguments[3:])
        has_lanes = signature.args[1].ndim == 2
        weights = do.vectors(weights, 0) if has_lanes else weights
        read_weight = do.load if has_lanes else do.broadcast
        source_at, source_pitch, source_area = source
        target_at, target_pitch, target_area = target
        filters_at, offsets_at, c_in, last_channel = filters

        # A tile that reaches past the last output channel computes that channel again.
        channels = [
            builder.select(builder.icmp_signed("<", n, last_channel), n, last_channel)
            for n in map(cgutils.intp_t, range(n_channels))
        ]
        banks = [
            do.offset(do.offset(weights, filters_at), builder.mul(channel, c_in), 9)
            for channel in channels
        ]
        offsets = [read_weight(do.offset(do.offset(weights, offsets_at), at)) for at in channels]
        masks = {
            (y, x): do.broadcast(do.offset(do.offset(first_sums, edges[y]), x)) for y, x in pixels
        }
        sums = {
            (out, y, x): cgutils.alloca_once_value(builder, builder.fadd(offsets[out], masks[y, x]))
            for out in range(n_channels)
            for y, x in pixels
        }

        with cgutils.for_range(builder, c_in) as loop:
            plane = do.offset(do.vectors(arena, source_at), loop.index, source_area)
            for dy, dx, out in product(range(3), range(3), range(n_channels)):
                weight = read_weight(do.offset(do.offset(banks[out], loop.index, 9), 3 * dy + dx))
                for y, x in pixels:
                    row = do.offset(plane, step * y + dy, source_pitch)
                    pixel = do.load(do.offset(row, step * x + dx))
                    do.multiply_add(weight, pixel, sums[out, y, x])

        for out, channel in enumerate(channels):
            results: dict[tuple[int, int], Any] = {}
            for y, x in pixels:
                place = (y // 2, x // 2) if pooled else (y, x)
                value = do.zero_up_to(do.load(sums[out, y, x]), floor)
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


def make_strip(
    n_channels: int, pooled: bool, floor: float = 0.0, step: int = 1
) -> Callable[..., None]:
    """Two rows of a layer, in tiles of `n_channels` output channels. A `floor` of 0 is the ReLU."""
    n_columns = _SUMS // (TILE_ROWS * n_channels)
    tile = _make_tile(n_channels, n_columns, pooled, floor, step)
    shrink = 2 if pooled else 1

    @numba.njit(no_cpython_wrapper=True, _nrt=False)
    def strip(arena: Any, weights: Any, source: Any, target: Any, filters: Any, shape: Any) -> None:
        source_start, source_pitch, source_area = source
        target_start, target_pitch, target_area = target
        filters_start, offsets_start, c_in, c_out = filters
        n_rows, width = shape
        for x in range(0, width, n_columns):
            edge = max(0, TILE_COLUMNS - (width - x))
            edges = (edge, edge if n_rows > 1 else TILE_COLUMNS)
            for out in range(0, c_out, n_channels):
                tile(
                    arena,
                    weights,
                    _FIRST_SUMS,
                    (source_start + step * x, source_pitch, source_area),
                    (target_start + x // shrink + out * target_area, target_pitch, target_area),
                    (filters_start + out * c_in * 9, offsets_start + out, c_in, c_out - out - 1),
                    edges,
                )

    return strip


NARROW, WIDE = _SUMS // 8, _SUMS // 4
_narrow, _narrow_pooled = make_strip(NARROW, False), make_strip(NARROW, True)
_wide, _wide_pooled = make_strip(WIDE, False), make_strip(WIDE, True)
_strided = make_strip(WIDE, False, step=2)


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def _convolve(
    arena: Any, weights: Any, planes: Any, filters: Any, depth: int, start: int, networks: Any
) -> None:
    """One layer of the networks (first, count), on the planes that begin at `start`."""
    source, target, scratch, layer = planes[depth], planes[depth + 1], planes[-1], filters[depth]
    first, count = networks
    c_out, first_out = layer.c_out * count, layer.c_out * first
    bank = layer.start + first_out * layer.c_in * 9, layer.offsets + first_out, layer.c_in, c_out
    height, width = -(-source.height // layer.step), -(-source.width // layer.step)
    for y in range(0, height, TILE_ROWS):
        rows = start + layer.step * y * source.pitch, source.pitch, source.area
        if layer.blurred:
            to = scratch.start, scratch.pitch, scratch.area
        else:
            row = y // 2 if layer.pooled else y
            to = target.start + (row + 1) * target.pitch + 1, target.pitch, target.area
        run_strip(arena, weights, rows, to, bank, (height - y, width), layer.pooled, layer.step)
        if layer.blurred:
            add_blurred(arena, to, target, c_out, y // 2)


@numba.njit(no_cpython_wrapper=True, _nrt=False, inline="always")
def run_strip(
    arena: Any, weights: Any, rows: Any, to: Any, bank: Any, shape: Any, pooled: Any, step: int
) -> None:
    if step > 1:
        # Tiles past the edge read on into the next planes, and their sums are masked.
        _strided(arena, weights, rows, to, bank, shape)
    elif bank[3] <= NARROW:
        if pooled:
            _narrow_pooled(arena, weights, rows, to, bank, shape)
        else:
            _narrow(arena, weights, rows, to, bank, shape)
    elif pooled:
        _wide_pooled(arena, weights, rows, to, bank, shape)
    else:
        _wide(arena, weights, rows, to, bank, shape)


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def add_blurred(arena: Any, strip: Any, target: Any, n_channels: int, row: int) -> None:
    """Add a strip's share to the three pooled rows that it reaches, while it is still in cache."""
    zero, three = everywhere(0), everywhere(3)
    height, width = target.height, target.width
    start, strip_pitch, area = strip
    below, pitch = strip_pitch * LANES, target.pitch * LANES
    to_own, to_others = everywhere(3 / 64), everywhere(1 / 64)
    for channel in range(n_channels):
        at = (start + channel * area) * LANES
        to = (target.start + channel * target.area + 1) * LANES + (row + 1) * pitch
        upper_left, lower_left = zero, zero
        upper_first, lower_first = load(arena, at), load(arena, at + below)
        for x in range(width):
            upper_second, lower_second = load(arena, at + LANES), load(arena, at + below + LANES)
            upper = upper_left + three * (upper_first + upper_second)
            lower = lower_left + three * (lower_first + lower_second)
            at += 2 * LANES
            if x + 1 < width:
                upper_first, lower_first = load(arena, at), load(arena, at + below)
                upper, lower = upper + upper_first, lower + lower_first
            upper_left, lower_left = upper_second, lower_second
            own = to_own * (upper + lower)
            if row > 0:
                store(arena, to - pitch, load(arena, to - pitch) + to_others * upper)
                own = own + load(arena, to)
            store(arena, to, own)
            if row + 1 < height:
                store(arena, to + pitch, to_others * lower)
            to += LANES


@numba.njit(no_cpython_wrapper=True)
def load_images(images: Any, arena: Any, planes: Any) -> None:
    count, channels, height, width = images.shape
    for channel in range(channels):
        for y in range(height):
            row = planes.start + channel * planes.area + (y + 1) * planes.pitch + 1
            if count == 1:
                for x in range(width):
                    store(arena, (row + x) * LANES, everywhere(images[0, channel, y, x]))
                continue
            for lane in range(count):
                for x in range(width):
                    arena[(row + x) * LANES + lane] = images[lane, channel, y, x]


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def _pool(arena: Any, planes: Any, start: int, windows: Any, pooled: Any, shape: Any) -> None:
    """Fill `pooled` (window, channel, lane). A window past those of `windows` is the maximum."""
    n_windows, n_channels = shape
    height, width, pitch, area = planes.height, planes.width, planes.pitch, planes.area
    for window in range(n_windows):
        # Four channels at a time, since each sum must wait for its own last step.
        for first in range(0, n_channels, 4):
            last = n_channels - 1 - first
            b, c, d = min(1, last), min(2, last), min(3, last)
            to_b, to_c, to_d = b * area * LANES, c * area * LANES, d * area * LANES
            of_a = of_b = of_c = of_d = everywhere(0)
            for y in range(height):
                row = (start + first * area + (y + 1) * pitch + 1) * LANES
                if window < len(windows):
                    for x in range(width):
                        at = row + x * LANES
                        weight = load_everywhere(windows, (window * height + y) * width + x)
                        of_a = of_a + weight * load(arena, at)
                        of_b = of_b + weight * load(arena, at + to_b)
                        of_c = of_c + weight * load(arena, at + to_c)
                        of_d = of_d + weight * load(arena, at + to_d)
                else:
                    for x in range(width):
                        at = row + x * LANES
                        of_a = maximum(of_a, load(arena, at))
                        of_b = maximum(of_b, load(arena, at + to_b))
                        of_c = maximum(of_c, load(arena, at + to_c))
                        of_d = maximum(of_d, load(arena, at + to_d))
            to = (window * n_channels + first) * LANES
            store(pooled, to, of_a)
            store(pooled, to + b * LANES, of_b)
            store(pooled, to + c * LANES, of_c)
            store(pooled, to + d * LANES, of_d)


@entry_point
def run_lanes(
    images: np.ndarray,
    weights: np.ndarray,
    filters: Any,
    planes: Any,
    windows: np.ndarray,
    arena: np.ndarray,
    outputs: np.ndarray,
    first_network: int,
    end_network: int,
) -> None:
    """Run a range of networks on at most LANES images. Layer i maps planes[i] to planes[i + 1]."""
    n_lanes, n_networks, n_windows, n_channels = outputs.shape
    flat = outputs.reshape(n_lanes, n_networks, -1)
    pooled = np.empty((n_windows * n_channels, LANES), np.float32)
    load_images(images, arena, planes[0])
    for first in range(first_network, end_network, NETWORKS_PER_STEP):
        count = min(NETWORKS_PER_STEP, end_network - first)
        _convolve(arena, weights, planes, filters, np.intp(0), planes[0].start, (first, count))
        for network in range(first, first + count):
            start = planes[1].start + (network - first) * filters[0].c_out * planes[1].area
            for depth in range(1, len(filters)):
                _convolve(arena, weights, planes, filters, depth, start, (network, np.intp(1)))
                start = planes[depth + 1].start
            _pool(arena, planes[-2], start, windows, pooled, (n_windows, n_channels))
            for lane in range(n_lanes):
                for value in range(len(pooled)):
                    flat[lane, network, value] = pooled[value, lane]
