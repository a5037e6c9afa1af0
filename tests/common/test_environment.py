import subprocess
import sys
import time
from pathlib import Path

import numba
import psutil
import pytest
import torch

from sklearn_convkernel._runtime import compiled, limits, memory, products
from sklearn_convkernel.myrtle.features._cpu_kernel import run_lanes

on_linux = pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")


@on_linux
@pytest.mark.parametrize(
    ("entry", "root", "limit_file", "stat", "unlimited"),
    [
        ("0::", "", "memory.max", "anon 200\nfile 9000\nshmem 100", "max"),
        (
            "4:memory:",
            "memory",
            "memory.limit_in_bytes",
            "total_cache 9000\ntotal_rss 200\ntotal_shmem 100",
            str(2**63 - 4096),
        ),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("limited", ["", "slurm/job", "slurm/job/step"])
def test_a_control_groups_limit_is_seen_and_its_page_cache_is_free(
    tmp_path, monkeypatch, entry, root, limit_file, stat, unlimited, limited
):
    for group in ("", "slurm", "slurm/job", "slurm/job/step"):
        (folder := tmp_path / root / group).mkdir(exist_ok=True)
        (folder / limit_file).write_text("10000\n" if group == limited else unlimited)
        (folder / "memory.stat").write_text(stat)
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/other\n{entry}/slurm/job/step\n")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    assert limits.room_under_limits() == 9700


@on_linux
def test_a_limit_on_the_address_space_is_seen():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**8, before[1]))
    time.sleep(memory._SECONDS_PER_READING)
    try:
        available = memory.available_bytes(memory.HOST)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
        time.sleep(memory._SECONDS_PER_READING)
    assert 9e7 < available <= 1e8


def test_kernels_compile_where_nothing_can_be_cached(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert compiled.entry_point(lambda x: x + 1)(1) == 2


def test_compiled_code_is_not_cached_inside_the_package():
    assert not Path(run_lanes.stats.cache_path).is_relative_to(Path(compiled.__file__).parents[1])


@on_linux
def test_a_control_group_need_not_have_statistics(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(10**11))
    (tmp_path / "own").write_text("0::/\n")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    assert 10**11 - psutil.Process().memory_info().rss < limits.room_under_limits() < 10**11


@on_linux
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_each_worker_of_a_pool_has_a_rank_of_its_own(tmp_path, method):
    # Loaded by its path, so that the workers need not import torch.
    (tmp_path / "pool.py").write_text(f"""
import multiprocessing, runpy
def work(barrier, found):
    limits = runpy.run_path({limits.__file__!r})
    barrier.wait()
    found.put((limits["local_worker_rank"](), limits["count_local_workers"]()))
    barrier.wait()
if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    shared = context.Barrier(4), context.Queue()
    workers = [context.Process(target=work, args=shared) for _ in range(4)]
    [worker.start() for worker in workers]
    print(sorted(shared[1].get(timeout=60) for _ in workers))
""")
    printed = subprocess.check_output([sys.executable, tmp_path / "pool.py"], text=True)
    assert printed.strip() == str([(rank, 4) for rank in range(4)])


@pytest.mark.parametrize("saturates", [False, True])
def test_int8_products_are_used_only_if_they_are_exact(monkeypatch, saturates):
    def multiply(left, right):
        # Without VNNI, oneDNN shifts one side to uint8 and adds pairs of products in int16.
        pairs = ((left.long() + 128)[:, :, None] * right.long()).unflatten(1, (-1, 2)).sum(dim=2)
        pairs = pairs.clamp(-(2**15), 2**15 - 1) if saturates else pairs
        return pairs.sum(dim=1) - 128 * right.long().sum(dim=0)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(torch, "_int_mm", multiply)
    monkeypatch.setattr(products, "_is_int8_exact", products._is_int8_exact.__wrapped__)
    assert products.has_fast_int8(memory.HOST) != saturates
