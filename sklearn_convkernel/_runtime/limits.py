"""This process's share of the machine: limits on its memory, and the workers beside it."""

import math
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def room_under_limits() -> float:
    """The bytes left under `ulimit -v`, and in every control group that holds this process."""
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0]
    room = math.inf if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms
    return min([room, *_room_in_groups()])


def is_worker() -> bool:
    return multiprocessing.parent_process() is not None


def count_local_workers() -> int:
    """The size of the pool of processes that this one belongs to, as in a parallel search."""
    return len(_pool())


def local_worker_rank() -> int:
    return _pool().index(os.getpid())


def _pool() -> list[int]:
    members = {os.getpid()}
    if is_worker():
        with suppress(psutil.Error):  # A process can end while it is read.
            # Under forkserver, the workers are that server's children, and have its command line.
            own = " ".join(psutil.Process().cmdline())
            helpers = [name for name in ("resource_tracker", "forkserver") if name not in own]
            for sibling in psutil.Process(os.getppid()).children():
                if not any(name in " ".join(sibling.cmdline()) for name in helpers):
                    members.add(sibling.pid)
    return sorted(members)


def _room_in_groups() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit_name, used = _MOUNT, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):  # cgroup v1
            root, limit_name = _MOUNT / controllers, "memory.limit_in_bytes"
            used = "total_rss", "total_shmem"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            file = folder / limit_name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit) - _used_bytes(folder / "memory.stat", used)


def _used_bytes(statistics: Path, names: tuple[str, ...]) -> int:
    """Without the page cache, which holds memory maps and can be given back."""
    if not statistics.exists():  # As under gVisor.
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared
    words = statistics.read_text().split()
    usage = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(usage.get(name, 0)) for name in names)
