"""The fused CPU path: lays out the kernel's memory and spreads its work over threads."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from threading import local

import numpy as np
import torch

from .._common.device import to_numpy
from .._common.memory import spans, threads_that_fit
from .._common.vectors import LANES, aligned_zeros, round_up
from ._cpu_kernel import (
    FILTERS,
    NETWORKS_PER_STEP,
    PLANES,
    TILE_COLUMNS,
    TILE_ROWS,
    run_lanes,
)
from ._layout import Layer, halve

IMAGES_PER_GROUP = LANES

# Several tasks per thread keep fast and slow cores busy until the end.
_TASKS_PER_THREAD = 4
_VECTOR_BYTES = 4 * LANES


def run_networks(
    images: torch.Tensor, filters: Sequence[torch.Tensor], layers: Sequence[Layer]
) -> torch.Tensor:
    """Each network's last activations, summed over the image: (n_images, n_networks, c_out)."""
    n_networks = len(filters[0])
    pixels = to_numpy(images.contiguous())
    weights = np.concatenate([to_numpy(stack).ravel() for stack in filters])
    filter_table = _filter_table(layers, n_networks)
    plane_table, n_vectors = _plane_table(layers)
    outputs = np.empty((len(images), n_networks, layers[-1].out_channels), np.float32)
    thread = local()

    def run(task: tuple[slice, slice]) -> None:
        rows, networks = task
        if not hasattr(thread, "arena"):
            thread.arena = aligned_zeros(n_vectors * LANES)
        run_lanes(
            pixels[rows],
            weights,
            filter_table,
            plane_table,
            thread.arena,
            outputs[rows],
            networks.start,
            networks.stop,
        )

    n_threads = threads_that_fit(workspace_bytes(layers))
    image_groups = spans(len(images), LANES)
    n_shares = math.ceil(_TASKS_PER_THREAD * n_threads / len(image_groups))
    shares = spans(n_networks, round_up(math.ceil(n_networks / n_shares), NETWORKS_PER_STEP))
    with ThreadPoolExecutor(n_threads) as pool:
        list(pool.map(run, product(image_groups, shares)))
    return torch.from_numpy(outputs)


def workspace_bytes(layers: Sequence[Layer]) -> int:
    """The size of one thread's arena."""
    return _plane_table(layers)[1] * _VECTOR_BYTES


def _filter_table(layers: Sequence[Layer], n_networks: int) -> np.ndarray:
    rows, start = [], 0
    for layer in layers:
        rows.append((start, layer.in_channels, layer.out_channels, layer.pooled))
        start += n_networks * layer.n_weights
    return np.array(rows, FILTERS)


def _plane_table(layers: Sequence[Layer]) -> tuple[np.ndarray, int]:
    """Where the image and each layer's output lie in the arena, and the arena's length."""
    shapes = [(layers[0].in_channels, layers[0].height, layers[0].width)]
    for depth, layer in enumerate(layers):
        channels = layer.out_channels * (NETWORKS_PER_STEP if depth == 0 else 1)
        sides = layer.height, layer.width
        height, width = map(halve, sides) if layer.pooled else sides
        shapes.append((channels, height, width))
    rows, start = [], 0
    for channels, height, width in shapes:
        pitch = round_up(width, TILE_COLUMNS) + 2
        area = (round_up(height, TILE_ROWS) + 2) * pitch
        rows.append((start, pitch, area, height, width))
        start += channels * area
    return np.array(rows, PLANES), start
