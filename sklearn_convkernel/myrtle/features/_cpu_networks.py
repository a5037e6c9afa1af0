"""The fused CPU path: lays out the kernel's memory and spreads its work over threads."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._runtime.device import to_numpy
from ..._runtime.memory import spans, threads_that_fit
from ..._runtime.vectors import LANES, round_up
from .._layout import Layer
from .._threads import map_with_arenas
from ._cpu_gradient_kernel import run_lanes_backward
from ._cpu_kernel import NETWORKS_PER_STEP, run_lanes
from ._cpu_memory import by_lane, filter_table, gradient_plane_table, packed_weights, plane_table
from ._windows import Windows

IMAGES_PER_GROUP = LANES
MAKES_VIEWS = True

# Several tasks per thread keep fast and slow cores busy until the end.
_TASKS_PER_THREAD = 4
# A task first transposes its images, which takes as long as several networks.
_FEWEST_NETWORKS_PER_TASK = 64
_VECTOR_BYTES = 4 * LANES
# With a smaller share of the lanes filled by images, networks fill them.
_LEAST_FILL = 0.7


class _Lanes(NamedTuple):
    """A vector holds LANES images or, if `n_networks` is LANES, that many networks on one image.

    `n_runs` is the number of networks, or of such vectors of them, padded to whole steps.
    """

    n_images: int
    n_networks: int
    n_runs: int

    @classmethod
    def choose(cls, n_images: int, n_networks: int) -> "_Lanes":
        alone, grouped = (
            round_up(math.ceil(n_networks / n), NETWORKS_PER_STEP) for n in (1, LANES)
        )
        if n_images * grouped < _LEAST_FILL * math.ceil(n_images / LANES) * alone:
            return cls(n_images, LANES, grouped)
        return cls(n_images, 1, alone)

    def map(self, run: Callable[..., Any], planes: np.ndarray, n_vectors: int) -> list[Any]:
        """`run((images, runs), arena)` for each task, spread over threads."""
        n_threads = threads_that_fit(n_vectors * _VECTOR_BYTES)
        groups = spans(self.n_images, LANES // self.n_networks)
        for_even_work = n_threads // math.gcd(n_threads, len(groups))
        n_shares = min(
            math.ceil(_TASKS_PER_THREAD * n_threads / len(groups)),
            max(for_even_work, self.n_runs // _FEWEST_NETWORKS_PER_TASK),
        )
        shares = spans(self.n_runs, round_up(math.ceil(self.n_runs / n_shares), NETWORKS_PER_STEP))
        tasks = product(groups, shares)
        return list(map_with_arenas(run, tasks, n_threads, n_vectors * LANES, planes.tobytes()))


def run_networks(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
    n_views: int = 1,
) -> torch.Tensor:
    """The last activations, pooled over each window: (images, networks, windows, c_out).

    They are summed over two mirror views or, of square images, over eight.
    """
    lanes, pixels = _Lanes.choose(len(images), len(filters[0])), to_numpy(images.contiguous())
    weights = packed_weights(filters, offsets, lanes.n_networks)
    planes, n_vectors = plane_table(tuple(layers))
    tables = filter_table(tuple(layers), lanes.n_runs), planes, windows.weights.astype(np.float32)
    shape = lanes.n_runs, windows.count, layers[-1].out_channels
    outputs = np.empty((len(images), lanes.n_networks, *shape), np.float32)

    def run(task: tuple[slice, slice], arena: np.ndarray) -> None:
        rows, runs = task
        out = outputs[rows].reshape(-1, *shape)
        run_lanes(pixels[rows], weights, *tables, arena, out, runs.start, runs.stop, n_views)

    lanes.map(run, planes, n_vectors)
    return torch.from_numpy(outputs).flatten(1, 2)[:, : len(filters[0])]


def run_backward(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
    gradients: torch.Tensor,
) -> torch.Tensor:
    """The images' gradients, from those of the outputs of `run_networks`."""
    lanes, pixels = _Lanes.choose(len(images), len(filters[0])), to_numpy(images.contiguous())
    weights = [packed_weights(filters, offsets, lanes.n_networks, back) for back in (False, True)]
    planes, n_vectors = gradient_plane_table(tuple(layers))
    tables = filter_table(tuple(layers), lanes.n_runs), planes, windows.weights.astype(np.float32)
    _, channels, height, width = images.shape
    by_network = by_lane(to_numpy(gradients).swapaxes(0, 1), lanes.n_networks)

    def run(task: tuple[slice, slice], arena: np.ndarray) -> tuple[slice, np.ndarray]:
        rows, runs = task
        given = by_network[:, runs, rows].transpose(1, 3, 4, 0, 2)
        own = np.zeros((lanes.n_runs, *gradients.shape[2:], LANES), np.float32)
        own[runs, ..., : given.shape[3] * given.shape[4]] = given.reshape(*given.shape[:3], -1)
        sums = np.zeros((channels, planes[0, 0]["area"], LANES), np.float32)
        run_lanes_backward(pixels[rows], *weights, *tables, arena, own, sums, runs.start, runs.stop)
        sums = sums.reshape(
            channels, -1, planes[0, 0]["pitch"], lanes.n_networks, LANES // lanes.n_networks
        )
        return rows, sums[:, 1 : height + 1, 1 : width + 1, :, : rows.stop - rows.start].sum(axis=3)

    result = np.zeros(images.shape, np.float32)
    for rows, sums in lanes.map(run, planes, n_vectors):
        result[rows] += np.moveaxis(sums, 3, 0)
    return torch.from_numpy(result)


def workspace_bytes(layers: Sequence[Layer]) -> int:
    """The size of one thread's arena."""
    return plane_table(tuple(layers))[1] * _VECTOR_BYTES
