"""Running work as joblib tasks: in other processes, or on a Dask cluster."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from .lazy import LazyRows, whole_array

# A task starts no tasks of its own, and draws no progress bar.
inside_task = ContextVar("inside_task", default=False)

_MOST_RESENDS = 3


@dataclass(frozen=True)
class Shared:
    """What many tasks read. A cluster gets it once, and joblib's processes map it from a file."""

    value: Any
    # Its copy on a cluster, once it has been sent.
    futures: list[Any] = field(default_factory=list)

    def on(self, client: Any) -> Any:
        # Dask drops replicas that no task is using, so the only one can die with its worker.
        if not self.futures or self.futures[0].status != "finished":
            try:
                self.futures[:] = client.scatter([Shared(self.value)], hash=False)
            except (OSError, KeyError) as error:
                raise CancelledError("A worker was lost while it was sent data.") from error
            # Dask's own broadcast never ends if a worker dies in it. Tasks survive that.
            places = ({"workers": [at], "allow_other_workers": True} for at in client.nthreads())
            client.gather([client.submit(id, self.futures[0], pure=False, **at) for at in places])
        return self.futures[0]


@dataclass(frozen=True)
class Workers:
    n_jobs: int

    @property
    def count(self) -> int:
        return max(1, effective_n_jobs(self.n_jobs))

    def map(self, function: Callable[..., Any], tasks: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The results in the order of the tasks, so that their sum does not depend on timing."""
        backend = get_active_backend()[0]
        if hasattr(backend, "client"):
            return self._map_on_cluster(backend, function, list(tasks))
        # joblib's "multiprocessing" cannot stream results, and torch does not survive its fork.
        return self._map(None if backend.supports_return_generator else "loky", function, tasks)

    def _map(
        self, backend: Any, function: Callable[..., Any], tasks: Iterable[Sequence[Any]]
    ) -> Iterator[Any]:
        parallel = Parallel(self.n_jobs, backend, batch_size=1, return_as="generator")
        return parallel(delayed(_run)(function, *arguments) for arguments in tasks)

    def _map_on_cluster(
        self, cluster: Any, function: Callable[..., Any], tasks: list[Sequence[Any]]
    ) -> Iterator[Any]:
        n_done = n_resends = 0
        while n_done < len(tasks):
            try:
                left = [
                    [part.on(cluster.client) if isinstance(part, Shared) else part for part in task]
                    for task in tasks[n_done:]
                ]
                for result in self._map(_never_local(cluster), function, left):
                    n_done, n_resends = n_done + 1, 0
                    yield result
            except CancelledError:
                if (n_resends := n_resends + 1) > _MOST_RESENDS:
                    raise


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
