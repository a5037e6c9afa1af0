"""Threads for work that releases the interpreter's lock."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache


def thread_pool(n_threads: int) -> ThreadPoolExecutor:
    """Starting threads takes as long as a small task. A forked process needs its own."""
    return _pool(os.getpid(), n_threads)


@lru_cache(maxsize=2)
def _pool(process: int, n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, "sklearn-convkernel")
