"""Spreading the tasks of a fused CPU kernel over threads."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from threading import local
from typing import Any

import numpy as np

from .._runtime.threads import thread_pool
from .._runtime.vectors import aligned_zeros

_MOST_KEPT_VALUES = 2**21
_thread = local()


def map_with_arenas(
    run: Callable[[Any, np.ndarray], Any],
    tasks: Iterable[Any],
    n_threads: int,
    arena_size: int,
    layout: Hashable = None,
) -> Iterator[Any]:
    """`run(task, arena)` for each task. Each thread reuses one float32 workspace, zeroed at first.

    Calls that name the same `layout` share small arenas, whose page faults would slow a short call.
    """
    is_kept = layout is not None and arena_size <= _MOST_KEPT_VALUES
    store = _thread if is_kept else local()

    def with_arena(task: Any) -> Any:
        if getattr(store, "key", None) != (layout, arena_size):
            store.key, store.arena = (layout, arena_size), aligned_zeros(arena_size)
        return run(task, store.arena)

    return thread_pool(n_threads).map(with_arena, tasks)
