"""The compiled core of the fused CPU path.

A vector holds one pixel of LANES images, so every layer, however narrow, runs at full vector width
with scalar weights. A few networks at a time go through all their layers while the activations
stay in cache. These live in one flat arena, as planes of vectors with a border of zeros.

Given weights of shape (n, LANES), the same code runs one image with a network in each lane.
"""

from typing import Any

import numba
import numpy as np

from ..._runtime.compiled import entry_point
from ..._runtime.vectors import LANES, everywhere, load, load_everywhere, maximum, store
from .._layout import BLUR, POOL
from ._cpu_strips import NARROW, NOWHERE, TILE_ROWS, WIDE, make_strip

# The first layers of several networks read the same image, so they run as one wider layer.
NETWORKS_PER_STEP = 4

# A set of planes in the arena. Offsets count vectors, and `start` is the corner of the border.
PLANES = np.dtype([(name, np.intp) for name in ("start", "pitch", "area", "height", "width")])
# A layer in the flat array of weights: filters (network, c_out, c_in, 3, 3) from `start`, and
# offsets (network, c_out) from `offsets`.
_FIELDS = "start", "offsets", "c_in", "c_out", "pooled", "blurred", "step"
FILTERS = np.dtype([(name, np.intp) for name in _FIELDS])

_narrow, _narrow_pooled, _narrow_blurred = (make_strip(NARROW, at) for at in (None, POOL, BLUR))
_wide, _wide_pooled, _wide_blurred = (make_strip(WIDE, at) for at in (None, POOL, BLUR))
_strided = make_strip(WIDE, BLUR, step=2)


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def run_layer(
    arena: Any, weights: Any, layer: Any, networks: Any, source: Any, target: Any, kept: Any
) -> None:
    """One layer of the networks (first, count). `source` is planes, and where its own begin.

    `kept` is the place for the activations from before the pooling, or NOWHERE.
    """
    (first, count), (planes, start) = networks, source
    c_out, first_out = layer.c_out * count, layer.c_out * first
    bank = layer.start + first_out * layer.c_in * 9, layer.offsets + first_out, layer.c_in, c_out
    height, width = -(-planes.height // layer.step), -(-planes.width // layer.step)
    if not (layer.pooled or layer.blurred):
        kept = inside(target)
    for y in range(0, height, TILE_ROWS):
        rows = start + layer.step * y * planes.pitch, planes.pitch, planes.area
        own, pooled, shape = below(kept, y), below(inside(target), y // 2), (y, height, width)
        if layer.step > 1:
            # Tiles past the edge read on into the next planes, and their sums are dropped.
            _strided(arena, weights, rows, own, pooled, bank, shape)
        elif c_out <= NARROW:
            if layer.blurred:
                _narrow_blurred(arena, weights, rows, own, pooled, bank, shape)
            elif layer.pooled:
                _narrow_pooled(arena, weights, rows, own, pooled, bank, shape)
            else:
                _narrow(arena, weights, rows, own, pooled, bank, shape)
        elif layer.blurred:
            _wide_blurred(arena, weights, rows, own, pooled, bank, shape)
        elif layer.pooled:
            _wide_pooled(arena, weights, rows, own, pooled, bank, shape)
        else:
            _wide(arena, weights, rows, own, pooled, bank, shape)


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def inside(planes: Any) -> Any:
    """The place of the first pixel."""
    return planes.start + planes.pitch + 1, planes.pitch, planes.area


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def below(place: Any, n_rows: int) -> Any:
    return place[0] + n_rows * place[1], place[1], place[2]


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
def _next_view(arena: Any, planes: Any, n_channels: int, view: int) -> None:
    """Mirror the images in place. Views 1 to 7 in turn are all the other symmetries of a square."""
    (start, pitch, area), height, width = inside(planes), planes.height, planes.width
    if view % 2:
        corner, down, across = width - 1, pitch, -1
    elif view % 4:
        corner, down, across = (height - 1) * pitch, -pitch, 1
    else:
        corner, down, across = 0, 1, pitch
    for plane in range(start, start + n_channels * area, area):
        for y in range(height):
            for x in range(width):
                own = (plane + y * pitch + x) * LANES
                other = (plane + corner + y * down + x * across) * LANES
                if own < other:
                    held = load(arena, own)
                    store(arena, own, load(arena, other))
                    store(arena, other, held)


@numba.njit(no_cpython_wrapper=True, _nrt=False)
def _pool(arena: Any, planes: Any, start: int, windows: Any, pooled: Any) -> None:
    """Add to `pooled` (window, channel, lane). A window past those of `windows` is the maximum."""
    n_windows, n_channels, _ = pooled.shape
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
            for channel, value in enumerate((of_a, of_b, of_c, of_d)):
                if channel <= last:
                    store(pooled, to + channel * LANES, value + load(pooled, to + channel * LANES))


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
    n_views: int,
) -> None:
    """Run whole steps of networks on at most LANES images, and sum over their views.

    Layer i maps planes[i] to planes[i + 1].
    """
    n_lanes, _, n_windows, n_channels = outputs.shape
    pooled = np.zeros((end_network - first_network, n_windows, n_channels, LANES), np.float32)
    load_images(images, arena, planes[0])
    for view in range(n_views):
        if view:
            _next_view(arena, planes[0], filters[0].c_in, view)
        for first in range(first_network, end_network, NETWORKS_PER_STEP):
            step, source = (first, NETWORKS_PER_STEP), (planes[0], planes[0].start)
            run_layer(arena, weights, filters[0], step, source, planes[1], NOWHERE)
            for network in range(first, first + NETWORKS_PER_STEP):
                start = planes[1].start + (network - first) * filters[0].c_out * planes[1].area
                for depth in range(1, len(filters)):
                    source, target = (planes[depth], start), planes[depth + 1]
                    run_layer(arena, weights, filters[depth], (network, 1), source, target, NOWHERE)
                    start = target.start
                _pool(arena, planes[-1], start, windows, pooled[network - first_network])
    values = pooled.reshape(-1, LANES)
    for lane in range(n_lanes):
        row = outputs[lane].reshape(-1)[first_network * n_windows * n_channels :]
        for at in range(len(values)):
            row[at] = values[at, lane]
