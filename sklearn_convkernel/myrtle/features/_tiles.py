"""Where the images wait while one block of features after another is computed from them."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
import torch

from ..._runtime.device import Values, float_dtype
from ..._runtime.lazy import PART_BYTES, LazyRows, Samples, rows_per_part
from ..._runtime.memory import HOST, fits_with_room, gpu_tile_bytes, spans
from ..._runtime.tasks import Shared, Workers, shareable

# From images, the dtype to read them as, and a device: the networks' input.
Prepare = Callable[[np.ndarray, np.dtype, torch.device], torch.Tensor]
# From images as they are or prepared, their dtype and some columns: tiles, from the top down.
Compute = Callable[[Values, np.dtype, slice], Iterator[torch.Tensor]]

_MOST_ROWS_PER_TASK = 8192


def plan_tiles(
    prepare: Prepare,
    compute: Compute,
    images: Samples,
    device: torch.device,
    workers: Workers | None,
) -> Callable[[slice], Iterator[torch.Tensor]]:
    """Send the images where they are needed, once. Returns the tiles of any range of columns."""
    dtype = float_dtype(images)
    if isinstance(images, LazyRows) and images.nbytes <= PART_BYTES:
        images = np.asarray(images)
    if workers:
        shared = Shared((compute, shareable(images)))
        parts = spans(len(images), min(_MOST_ROWS_PER_TASK, math.ceil(len(images) / workers.count)))
        return lambda columns: workers.map(_task, ((shared, rows, columns) for rows in parts))
    if isinstance(images, np.ndarray) and _can_keep(images.size * dtype.itemsize, device):
        resident = prepare(images, dtype, device)
        return lambda columns: compute(resident, dtype, columns)
    return lambda columns: _read_and_compute(compute, images, columns)


def _can_keep(n_bytes: int, device: torch.device) -> bool:
    if device.type == "cuda":
        return n_bytes <= gpu_tile_bytes(device)
    return n_bytes <= PART_BYTES and fits_with_room(4 * n_bytes, device)


def _read_and_compute(compute: Compute, images: Samples, columns: slice) -> Iterator[torch.Tensor]:
    step = rows_per_part(images) if isinstance(images, LazyRows) else len(images)
    return chain.from_iterable(
        compute(np.asarray(images[rows]), float_dtype(images), columns)
        for rows in spans(len(images), step)
    )


def _task(shared: Shared, rows: slice, columns: slice) -> torch.Tensor:
    compute, images = shared.value
    return torch.cat(list(_read_and_compute(compute, images[rows], columns))).to(HOST)
