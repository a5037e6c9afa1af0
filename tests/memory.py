"""Measuring the process, since tracemalloc sees neither torch's memory nor Numba's."""

import ctypes
import gc
from threading import Event, Thread

import psutil
import pytest

needs_glibc = pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's memory counters")


def peak_growth(work):
    """The most bytes by which the process grows during `work()`, mapped files apart."""
    process, is_done, trim = psutil.Process(), Event(), ctypes.CDLL(None).malloc_trim

    def own_bytes():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def bytes_in_use():
        # What the allocator has kept would hide new arrays, or count freed ones.
        trim(0)
        return own_bytes()

    def watch():
        while not is_done.wait(0.001):
            if own_bytes() > max(readings):
                readings.append(bytes_in_use())

    gc.collect()
    readings, watcher = [bytes_in_use()], Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        is_done.set()
        watcher.join()
    return max(readings) - readings[0]
