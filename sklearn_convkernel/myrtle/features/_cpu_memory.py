"""How the fused CPU kernels' weights and activations lie in memory."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime.device import to_numpy
from ..._runtime.vectors import LANES, aligned_zeros, round_up
from .._layout import POOL, Layer
from ._cpu_kernel import FILTERS, NETWORKS_PER_STEP, PLANES
from ._cpu_strips import TILE_COLUMNS, TILE_ROWS

# Packed weights live as long as their filters, which a fitted transformer keeps between calls.
_PACKED = WeakTensorKeyDictionary()


def by_lane(stack: np.ndarray, n_lanes: int) -> np.ndarray:
    """From (networks, ...) to (lanes, networks, ...), with zeros to fill whole steps."""
    padding = np.zeros((-len(stack) % (n_lanes * NETWORKS_PER_STEP), *stack.shape[1:]), np.float32)
    return np.concatenate([stack, padding]).reshape(n_lanes, -1, *stack.shape[1:])


def packed_weights(
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    n_lanes: int,
    transposed: bool = False,
) -> np.ndarray:
    """All the filters and then the offsets: flat, or with a last axis of LANES networks."""
    packings = _PACKED.setdefault(filters[0], {})
    if (n_lanes, transposed) not in packings:
        shifts = (
            offsets if offsets and not transposed else [0 * at[:, :, 0, 0, 0] for at in filters]
        )
        parts = [by_lane(to_numpy(part), n_lanes) for part in (*filters, *shifts)]
        if transposed:
            # A step's first layers share their input, so backward they are one layer.
            parts[0] = parts[0].reshape(
                n_lanes, -1, NETWORKS_PER_STEP * len(filters[0][0]), *parts[0].shape[3:]
            )
            parts[: len(filters)] = (
                at.swapaxes(2, 3)[..., ::-1, ::-1] for at in parts[: len(filters)]
            )
            parts.append(np.zeros((n_lanes, filters[0].shape[2]), np.float32))
        columns = np.hstack([part.reshape(n_lanes, -1) for part in parts]).T
        packed = aligned_zeros(*columns.shape)
        packed[:] = columns
        packings[n_lanes, transposed] = packed if n_lanes == LANES else packed.ravel()
    return packings[n_lanes, transposed]


@lru_cache(maxsize=32)
def filter_table(layers: tuple[Layer, ...], n_networks: int) -> np.ndarray:
    rows, start, offsets = [], 0, n_networks * sum(layer.n_weights for layer in layers)
    for layer in layers:
        pooling = layer.pooling == POOL, layer.is_blurred, layer.step
        rows.append((start, offsets, layer.in_channels, layer.out_channels, *pooling))
        start += n_networks * layer.n_weights
        offsets += n_networks * layer.out_channels
    return np.array(rows, FILTERS)


@lru_cache(maxsize=32)
def plane_table(layers: tuple[Layer, ...]) -> tuple[np.ndarray, int]:
    """Where the image and each layer's output lie, and their length."""
    return _place(_shapes(layers))


@lru_cache(maxsize=32)
def gradient_plane_table(layers: tuple[Layer, ...]) -> tuple[np.ndarray, int]:
    """Rows: the image and outputs, their gradients, the unpooled activations, those unstrided."""
    shapes = _shapes(layers)
    pairs = [*zip((shape[0] for shape in shapes[1:]), layers, strict=True)]
    kept = [(count, *at.convolved_sides) for count, at in pairs]
    spread = [(count * (at.step > 1), at.height, at.width) for count, at in pairs]
    table, length = _place([*shapes, *shapes, *kept, (0, 0, 0), *spread, (0, 0, 0)])
    table = table.reshape(4, -1)
    for depth, layer in enumerate(layers):
        if not layer.pooling:
            table[2, depth] = table[0, depth + 1]
        if layer.step == 1:
            table[3, depth] = table[2, depth]
    return table, length


def _shapes(layers: Sequence[Layer]) -> list[tuple[int, int, int]]:
    first = layers[0]
    shapes = [(first.in_channels, first.height, first.width)]
    shapes += [(NETWORKS_PER_STEP * first.out_channels, *first.output_sides)]
    return shapes + [(layer.out_channels, *layer.output_sides) for layer in layers[1:]]


def _place(shapes: Sequence[tuple[int, int, int]]) -> tuple[np.ndarray, int]:
    """After a spare row, which is as long as any."""
    rows, start = [], shapes[0][2]
    for count, height, width in shapes:
        pitch = round_up(width, TILE_COLUMNS) + 2
        area = (round_up(height, TILE_ROWS) + 2) * pitch
        rows.append((start, pitch, area, height, width))
        start += count * area
    return np.array(rows, PLANES), start
