"""Running work as joblib tasks: in other processes, or on a Dask cluster."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from .lazy import LazyRows, whole_array

# A task starts no tasks of its own, and draws no progress bar.
inside_task = ContextVar("inside_task", default=False)


@dataclass(frozen=True)
class Shared:
    """What many tasks read. Dask would take a bare tuple or list apart."""

    value: Any


@dataclass(frozen=True)
class Workers:
    n_jobs: int

    @property
    def count(self) -> int:
        return max(1, effective_n_jobs(self.n_jobs))

    def share(self, value: Any) -> Any:
        """A handle for tasks, which receive it as a `Shared`.

        On a cluster every worker gets the value now, so it outlives the death of any one. joblib's
        own processes map its large arrays from a file.
        """
        if (cluster := _dask_backend()) is None:
            return Shared(value)
        return cluster.client.scatter([Shared(value)], broadcast=True, hash=False)[0]

    def map(self, function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """The results in the order of the tasks, so that their sum does not depend on timing."""
        cluster = _dask_backend()
        backend = cluster and _never_local(cluster)
        parallel = Parallel(self.n_jobs, backend, batch_size=1, return_as="generator")
        return parallel(delayed(_run)(function, *arguments) for arguments in tasks)


def find_workers(n_jobs: int | None) -> Workers | None:
    """None where the work is to be done in this process."""
    return None if n_jobs in (None, 1) or inside_task.get() else Workers(n_jobs)


def shareable(samples: Any) -> Any:
    """The same samples, in a form that reaches joblib's processes unchanged.

    Those open a memory map's file again. They misread reversed and transposed views, and miss what
    is not in the file. Behind a memoryview, joblib sees an ordinary array and sends its values.
    """
    if isinstance(samples, LazyRows):
        return replace(samples, source=shareable(samples.source))
    if not isinstance(samples, np.ndarray):
        return samples
    whole = whole_array(samples)
    if not isinstance(whole, np.memmap) or (
        whole.mode != "c"
        and os.path.exists(whole.filename or "")
        and whole.flags.c_contiguous
        and not samples.flags.f_contiguous
        and min(samples.strides) >= 0
    ):
        return samples
    return np.asarray(samples.data)


def _dask_backend() -> Any:
    backend = get_active_backend()[0]
    return backend if hasattr(backend, "client") else None


def _never_local(cluster: Any) -> Any:
    """With one worker left, joblib would run the tasks here, away from their data and the GPU."""
    base: Any = type(cluster)

    class NeverLocal(base):
        def effective_n_jobs(self, n_jobs: int) -> int:
            return max(2, super().effective_n_jobs(n_jobs))

    patience = cluster.wait_for_workers_timeout
    return NeverLocal(
        client=cluster.client, wait_for_workers_timeout=patience, **cluster.submit_kwargs
    )


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    token = inside_task.set(True)
    try:
        return function(*arguments)
    finally:
        inside_task.reset(token)
