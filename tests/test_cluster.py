"""Tasks on a real Dask cluster of two processes, and on joblib's own workers."""

import logging
import os
import signal
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from sklearn_convkernel._runtime.lazy import LazyRows
from sklearn_convkernel._runtime.limits import count_local_workers
from sklearn_convkernel._runtime.tasks import Shared, Workers, shareable
from sklearn_convkernel.myrtle.exact import _gram
from tests.models import outputs, small_features

pytestmark = pytest.mark.xdist_group("cluster")


def noisy(image, fuse=None):
    """Kills its worker, once, if it is given a fuse."""
    if fuse and fuse.exists() and torch.rand(()) < 0.02:
        fuse.unlink()
        os._exit(1)
    return image + 0.1 * np.random.rand()  # noqa: NPY002


AUGMENTED = BoostedExpmKernelClassifier(
    preprocess=ZCATransformer(),
    augment=noisy,
    features=small_features(),
    batch_size=25,
    max_iter=2,
    cv=0.3,
    random_state=0,
)
every_task = pytest.mark.parametrize(
    "model",
    [
        MyrtleRandomFeatures(n_components=9000, random_state=0),
        MyrtleKernel(),
        BoostedExpmKernelRegressor(kernel=MyrtleKernel(), random_state=0),
        AUGMENTED,
    ],
    ids=["feature blocks", "kernel tiles", "nested tiles", "batches"],
)


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def data(digits, monkeypatch):
    monkeypatch.setattr(_gram, "_LONGEST_SMALL_SIDE", 25)
    return digits[0][:70] / 255, digits[1][:70]


def count_tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


@every_task
def test_a_cluster_gives_the_serial_result(client, data, model):
    expected = outputs(clone(model).fit(*data), data[0][:30])
    at_start = count_tasks(client)
    with parallel_config("dask", client=client):
        actual = outputs(clone(model).set_params(n_jobs=-1).fit(*data), data[0][:30])
    assert count_tasks(client) >= at_start + 6
    assert_allclose(actual, expected, atol=1e-6)


def measure_scattering(client, monkeypatch):
    sent, scatter = [], client.scatter

    def measured(values, **settings):
        sent.append(len(cloudpickle.dumps(values)))
        return scatter(values, **settings)

    monkeypatch.setattr(client, "scatter", measured)
    return sent


def test_the_images_are_sent_once_for_all_rounds(client, data, monkeypatch):
    sent = measure_scattering(client, monkeypatch)
    model = clone(AUGMENTED).set_params(preprocess=None, flow_time=100, n_jobs=-1)
    with parallel_config("dask", client=client):
        model.fit(*data)
    assert sum(n_bytes > data[0].nbytes / 2 for n_bytes in sent) == 1


def test_a_warm_start_sends_the_images_once(client, data, monkeypatch):
    model = clone(AUGMENTED).set_params(early_stopping=False, warm_start=True).fit(*data)
    sent = measure_scattering(client, monkeypatch)
    with parallel_config("dask", client=client):
        model.set_params(max_iter=3, n_jobs=-1).fit(*data)
    assert sum(n_bytes > data[0].nbytes / 2 for n_bytes in sent) == 1


def test_the_serial_result_survives_a_killed_worker(client, data, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    model = clone(AUGMENTED).set_params(augment=partial(noisy, fuse=fuse), n_jobs=-1)
    with parallel_config("dask", client=client):
        model.fit(*data)
    assert not fuse.exists()
    assert_allclose(model.coef_, clone(AUGMENTED).fit(*data).coef_, atol=1e-6)


def add(shared, number, fuse=None):
    if fuse and fuse.exists():
        fuse.unlink()
        os._exit(1)
    return shared.value + number


@pytest.mark.parametrize("dies", ["between two maps", "during a map"])
def test_data_is_sent_again_when_its_last_replica_is_lost(client, tmp_path, dies):
    client.wait_for_workers(2)
    shared, workers, fuse = Shared(10), Workers(-1), tmp_path / "fuse"
    with parallel_config("dask", client=client):
        assert list(workers.map(add, [(shared, 1)])) == [11]
        # As Dask's memory manager does to data that lies idle.
        client.replicate(shared.futures, n=1)
        if dies == "between two maps":
            client.restart_workers(list(client.who_has(shared.futures)[shared.futures[0].key]))
        else:
            fuse.touch()
        tasks = [(shared, 0), (shared, 1), (shared, 2, fuse), (shared, 3)]
        assert list(workers.map(add, tasks)) == [10, 11, 12, 13]
    assert not fuse.exists()


@pytest.mark.parametrize("dies", ["before", "after"])
def test_a_worker_may_die_as_data_is_sent_out(client, monkeypatch, dies):
    client.wait_for_workers(2)
    scatter, victims = client.scatter, [next(iter(client.run(os.getpid).items()))]

    def scatter_as_one_dies(*values, **settings):
        if not victims:
            return scatter(*values, **settings)
        address, process = victims.pop()
        settings["workers"] = None if settings.get("broadcast") else [address]
        sent = scatter(*values, **settings) if dies == "after" else None
        os.kill(process, signal.SIGKILL)
        return sent or scatter(*values, **settings)

    monkeypatch.setattr(client, "scatter", scatter_as_one_dies)
    shared = Shared(10)
    with parallel_config("dask", client=client):
        assert list(Workers(-1).map(add, [(shared, 1), (shared, 2)])) == [11, 12]
    assert not victims


def test_local_workers_know_how_many_share_the_memory():
    assert count_local_workers() == 1
    assert min(Workers(2).map(count_local_workers, [()] * 4)) >= 2


@every_task
@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
def test_joblibs_own_workers_give_the_serial_result(data, model, backend):
    expected = outputs(clone(model).fit(*data), data[0][:30])
    with parallel_config(backend):
        actual = outputs(clone(model).set_params(n_jobs=2).fit(*data), data[0][:30])
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [small_features(), MyrtleKernel((1,)), clone(AUGMENTED).set_params(preprocess=None)],
    ids=["feature blocks", "kernel tiles", "batches"],
)
def test_a_reversed_memory_map_gives_the_serial_result(data, tmp_path, model):
    np.save(tmp_path / "images.npy", np.concatenate([data[0], data[0] / 2]))
    images, labels = np.load(tmp_path / "images.npy", mmap_mode="r")[39::-1], data[1][39::-1]
    serial, parallel = (clone(model).set_params(n_jobs=n).fit(images, labels) for n in (None, 2))
    assert_allclose(outputs(parallel, images), outputs(serial, images), atol=1e-6)


def test_every_kind_of_memory_map_reaches_joblibs_processes_unchanged(tmp_path):
    def mapped(name, mode="r", order="C"):
        np.save(tmp_path / name, np.arange(24.0).reshape((4, 6), order=order))
        return np.load(tmp_path / name, mmap_mode=mode)

    plain, edited, deleted = mapped("a.npy"), mapped("b.npy", "c"), mapped("c.npy")
    edited += 1
    (tmp_path / "c.npy").unlink()
    views = [plain[::2], plain.T, mapped("d.npy", order="F").T, edited, deleted]
    views.append(LazyRows.of(edited, np.negative))
    copies = Workers(2).map(np.array, ([shareable(view)] for view in views))
    for copy, view in zip(copies, views, strict=True):
        assert_array_equal(copy, np.asarray(view))
    assert shareable(plain) is plain
