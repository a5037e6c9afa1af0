"""How much memory is free, and cutting work into pieces that fit."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import psutil
import torch

from .limits import count_local_workers, room_under_limits

HOST = torch.device("cpu")

# Values in a piece of work: enough for fast matrix products, and only 32 MB in float64.
TILE_VALUES = 2**22
# Values in a piece that is converted and used at once, and should stay in cache between the two.
CACHE_VALUES = 2**19

_MOST_GPU_TILE_BYTES = 2**32
# The share of free memory that may hold results which only save time. The rest is workspace.
SPARE_SHARE = 0.6
# A reading of the machine is reused this long, since one prediction asks several times.
_SECONDS_PER_READING = 0.1

_way_out = ContextVar("way_out", default="")


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return _host_bytes(_moment())


def _moment() -> tuple[int, float]:
    """A forked worker inherits the caches, and must not find its parent's readings."""
    return os.getpid(), time.monotonic() // _SECONDS_PER_READING


@lru_cache(maxsize=1)
def _host_bytes(moment: tuple[int, float]) -> int:
    return int(max(0, min(psutil.virtual_memory().available, room_under_limits())))


@lru_cache(maxsize=1)
def _n_local_workers(moment: tuple[int, float]) -> int:
    return count_local_workers()


def own_free_bytes(device: torch.device) -> int:
    """This process's share of the free memory, which the other local workers also plan with."""
    return available_bytes(device) // _n_local_workers(_moment())


def fits_with_room(n_bytes: int, device: torch.device) -> bool:
    """Whether a result that only saves time can be kept, with room left to work in."""
    return n_bytes <= SPARE_SHARE * own_free_bytes(device)


def gpu_tile_bytes(device: torch.device) -> int:
    """Working memory for a piece of work: enough to keep a GPU busy, and a part of what is free."""
    return min(_MOST_GPU_TILE_BYTES, own_free_bytes(device) // 4)


def band_values(device: torch.device) -> int:
    """Values in a piece that is converted and used at once. On a GPU each piece costs a launch."""
    return CACHE_VALUES if device.type == "cpu" else 4 * TILE_VALUES


def threads_that_fit(bytes_per_thread: int) -> int:
    # torch's count is OpenMP's, which is what joblib and threadpoolctl limit.
    return max(1, min(torch.get_num_threads(), available_bytes(HOST) // (2 * bytes_per_thread)))


def require_memory(n_bytes: int, device: torch.device, what: str, way_out: str) -> None:
    available = available_bytes(device)
    if n_bytes > available:
        raise MemoryError(
            f"{what} would take {n_bytes / 1e9:,.2f} GB, and {available / 1e9:,.2f} GB are free "
            f"on device '{device}'. {_way_out.get() or way_out}"
        )


@contextmanager
def other_way_out(way_out: str) -> Iterator[None]:
    """For an estimator whose user cannot set the parameters of the steps inside it."""
    token = _way_out.set(way_out)
    try:
        yield
    finally:
        _way_out.reset(token)


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` items that cover `length` items."""
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
