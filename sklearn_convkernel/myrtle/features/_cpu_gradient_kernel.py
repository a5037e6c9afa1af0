"""The compiled gradient of the networks' outputs with respect to the images.

It shares the forward kernel's arena layout and tiles. A few networks at a time run forward, keeping
each layer's activations from before the pooling, and then backward through transposed filters.
"""

from typing import Any

import numba
import numpy as np

from ..._runtime.compiled import entry_point
from ..._runtime.vectors import (
    LANES,
    everywhere,
    load,
    load_everywhere,
    maximum,
    store,
    where_positive,
)
from ._cpu_kernel import NETWORKS_PER_STEP, inside, load_images, run_layer
from ._cpu_strips import NARROW, TILE_ROWS, WIDE, make_strip

_narrow, _wide = make_strip(NARROW, None, -np.inf), make_strip(WIDE, None, -np.inf)
_inner = numba.njit(no_cpython_wrapper=True, _nrt=False)


@_inner
def _spread_windows(
    arena: Any, planes: Any, start: int, to: int, windows: Any, gradients: Any, shape: Any
) -> None:
    """From `gradients` (window, channel, lane) to those of the last activations."""
    n_windows, n_channels = shape
    zero, one, height, width = everywhere(0), everywhere(1), planes.height, planes.width
    for channel in range(n_channels):
        corner = channel * planes.area + planes.pitch + 1
        top, share = zero, zero
        if n_windows > len(windows):
            # The pixels that tie for the maximum share its gradient.
            n_ties = zero
            for y in range(height):
                for x in range(width):
                    top = maximum(top, load(arena, (start + corner + y * planes.pitch + x) * LANES))
            for y in range(height):
                for x in range(width):
                    value = load(arena, (start + corner + y * planes.pitch + x) * LANES)
                    n_ties = n_ties + (one - where_positive(top - value, one))
            share = load(gradients, (len(windows) * n_channels + channel) * LANES) / n_ties
        for y in range(height):
            for x in range(width):
                at = corner + y * planes.pitch + x
                total = share - where_positive(top - load(arena, (start + at) * LANES), share)
                for window in range(len(windows)):
                    weight = load_everywhere(windows, (window * height + y) * width + x)
                    total = total + weight * load(
                        gradients, (window * n_channels + channel) * LANES
                    )
                store(arena, (to + at) * LANES, total)


@_inner
def _undo_pooling_and_relu(arena: Any, kept: Any, pooled: Any, layer: Any, n_channels: int) -> None:
    """Replace the `kept` activations by their gradients, from those of the `pooled` ones."""
    near, far = everywhere(3 / 8 if layer.blurred else 1), everywhere(1 / 8 if layer.blurred else 0)
    pitch, below = pooled.pitch * LANES, kept.pitch * LANES
    for channel in range(n_channels):
        for y in range(kept.height):
            to = (kept.start + channel * kept.area + 1) * LANES + (y + 1) * below
            at = (pooled.start + channel * pooled.area + 1) * LANES
            if not (layer.blurred or layer.pooled):
                for x in range(0, kept.width * LANES, LANES):
                    gradient = load(arena, at + (y + 1) * pitch + x)
                    store(arena, to + x, where_positive(load(arena, to + x), gradient))
                continue
            at += (y // 2 + 1) * pitch
            other = at + (pitch if y % 2 else -pitch)
            left, own = everywhere(0), near * load(arena, at) + far * load(arena, other)
            for x in range(LANES, (pooled.width + 1) * LANES, LANES):
                right = near * load(arena, at + x) + far * load(arena, other + x)
                store(arena, to, where_positive(load(arena, to), near * own + far * left))
                to += LANES
                store(arena, to, where_positive(load(arena, to), near * own + far * right))
                to += LANES
                left, own = own, right


@_inner
def _undo_stride(arena: Any, kept: Any, spread: Any, layer: Any, n_channels: int) -> None:
    """The odd rows and columns of `spread` stay zero. Without a stride it is `kept`."""
    for channel in range(n_channels * (layer.step > 1)):
        for y in range(kept.height):
            at = kept.start + channel * kept.area + (y + 1) * kept.pitch + 1
            to = spread.start + channel * spread.area + (2 * y + 1) * spread.pitch + 1
            for x in range(kept.width):
                store(arena, (to + 2 * x) * LANES, load(arena, (at + x) * LANES))


@_inner
def _backward(arena: Any, weights: Any, kept: Any, target: Any, to: int, bank: Any) -> None:
    for y in range(0, kept.height, TILE_ROWS):
        rows = kept.start + y * kept.pitch, kept.pitch, kept.area
        shape = y, kept.height, kept.width
        place = to + (y + 1) * target.pitch + 1, target.pitch, target.area
        if bank[3] <= NARROW:
            _narrow(arena, weights, rows, place, place, bank, shape)
        else:
            _wide(arena, weights, rows, place, place, bank, shape)


@entry_point
def run_lanes_backward(
    images: np.ndarray,
    weights: np.ndarray,
    transposed: np.ndarray,
    filters: Any,
    planes: Any,
    windows: np.ndarray,
    arena: np.ndarray,
    gradients: np.ndarray,
    result: np.ndarray,
    first_network: int,
    end_network: int,
) -> None:
    """Add to `result` (channels, rows, pitch, lane), for `gradients` (network, window, c, lane).

    The networks are whole steps. `planes` is a `gradient_plane_table`.
    `transposed` has zeros for offsets.
    """
    values, slopes, kept, spread = planes[0], planes[1], planes[2], planes[3]
    n_layers, width, zeros = len(filters), filters[0].c_out, filters[0].offsets
    load_images(images, arena, values[0])
    for first in range(first_network, end_network, NETWORKS_PER_STEP):
        step, source = (first, NETWORKS_PER_STEP), (values[0], values[0].start)
        run_layer(arena, weights, filters[0], step, source, values[1], inside(kept[0]))
        for network in range(first, first + NETWORKS_PER_STEP):
            # The first layer's planes hold all the step's networks.
            shift = (network - first) * width * values[1].area
            for depth in range(1, n_layers):
                source = values[depth], values[depth].start + shift * (depth == 1)
                target, own = values[depth + 1], inside(kept[depth])
                run_layer(arena, weights, filters[depth], (network, 1), source, target, own)
            last, moved = values[n_layers], shift * (n_layers == 1)
            to = slopes[n_layers].start + moved
            _spread_windows(
                arena,
                last,
                last.start + moved,
                to,
                windows,
                gradients[network],
                gradients.shape[1:3],
            )
            for depth in range(n_layers - 1, 0, -1):
                layer = filters[depth]
                _undo_pooling_and_relu(arena, kept[depth], slopes[depth + 1], layer, layer.c_out)
                _undo_stride(arena, kept[depth], spread[depth], layer, layer.c_out)
                bank = (
                    layer.start + network * layer.c_out * layer.c_in * 9,
                    zeros,
                    layer.c_out,
                    layer.c_in,
                )
                to = slopes[depth].start + shift * (depth == 1)
                _backward(arena, transposed, spread[depth], slopes[depth], to, bank)
        layer, n_channels = filters[0], NETWORKS_PER_STEP * width
        _undo_pooling_and_relu(arena, kept[0], slopes[1], layer, n_channels)
        _undo_stride(arena, kept[0], spread[0], layer, n_channels)
        bank = layer.start + first * width * layer.c_in * 9, zeros, n_channels, layer.c_in
        _backward(arena, transposed, spread[0], slopes[0], slopes[0].start, bank)
        for at in range(0, result.size, LANES):
            store(result, at, load(result, at) + load(arena, slopes[0].start * LANES + at))
