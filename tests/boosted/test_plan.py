from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_convkernel import BoostedExpmKernelClassifier, BoostedExpmKernelRegressor
from sklearn_convkernel.design import _plan
from sklearn_convkernel.design._kernels import NamedKernel
from sklearn_convkernel.design._plan import FreeMemory, Job, plan_fit
from sklearn_convkernel.solvers._rounds import plan_batches
from tests.memory import needs_glibc, peak_growth

GB = 10**9
NETWORKS = {"features": "blocks", "itemsize": 4}
ROUNDED = {**NETWORKS, "int8": True}


def job(n_rows, n_columns, **settings):
    n_batches, batch_size = plan_batches(n_rows, 2560, 2 / 3)
    return Job(n_rows, n_columns, 10, n_batches, batch_size, n_batches > 1, **settings)


@pytest.mark.parametrize(
    ("job", "free", "expected"),
    [
        (job(20_000, 32), [16 * GB], ("primal", None, None)),
        (job(60_000, 3072, itemsize=4), [64 * GB], ("primal", None, None)),
        (job(6000, 3072, itemsize=4), [16 * GB], ("dual", None, "device")),
        (job(2000, 16_384, **NETWORKS), [16 * GB], ("primal", "device", None)),
        (job(1280, 400_000, **NETWORKS), [16 * GB], ("primal", None, None)),
        (job(1280, 400_000, kernel="rbf", **NETWORKS), [16 * GB], ("dual", "device", None)),
        (job(10_000, 36_864, **NETWORKS), [16 * GB], ("dual", "device", "device")),
        (job(50_000, 98_304, kernel="rbf", **ROUNDED), [14 * GB], ("dual", "device", "device")),
        (job(50_000, 98_304, kernel="rbf", **NETWORKS), [14 * GB], ("dual", None, "device")),
        (job(50_000, 98_304, **NETWORKS), [64 * GB, 16 * GB], ("dual", "host", "device")),
        (job(10**6, 98_304, **ROUNDED), [16 * GB], ("primal", None, None)),
        (job(10**6, 32, kernel="rbf"), [16 * GB], ("dual", None, None)),
        (job(6000, 4096, augments=True, **NETWORKS), [16 * GB], ("primal", None, None)),
        (job(6000, 10**6, features="whole"), [16 * GB], ("primal", None, None)),
        (job(20_000, 32, earlier_space="dual"), [16 * GB], ("dual", None, "device")),
        (job(20_000, 32, earlier_space="format 1"), [16 * GB], ("dual", None, "device")),
        (job(6000, 32, earlier_space="format 1", solver="primal"), [GB], ("primal", None, None)),
        (
            job(3000, 70_000, earlier_space="format 1", solver="primal", **NETWORKS),
            [16 * GB],
            ("dual", "device", "device"),
        ),
        (job(20_000, 1, kernel="function"), [16 * GB, GB], ("dual", None, "host")),
        (job(20_000, 1, kernel="function"), [GB], ("dual", None, None)),
        (job(20_000, 1, kernel="estimator"), [GB], ("dual", None, "host")),
    ],
)
def test_what_is_kept(job, free, expected):
    plan = plan_fit(job, FreeMemory(*free))
    assert (plan.space, plan.features, plan.gram) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_fits_in_memory_and_its_rounding_does_not_depend_on_it(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        n_rows, n_columns, free = (int(10 ** rng.uniform(1, top)) for top in (6, 6, 11))
        settings = {"features": ("given", "blocks", "whole"), "kernel": ("linear", "rbf")}
        case = job(n_rows, n_columns, **{name: rng.choice(at) for name, at in settings.items()})
        case = replace(case, int8=case.features == "blocks")
        plan = plan_fit(case, FreeMemory(free))
        assert plan.n_bytes <= 0.85 * free
        assert plan.int8 == plan_fit(case, FreeMemory(0)).int8


def test_verbose_says_what_is_kept_and_why(digits, capsys):
    BoostedExpmKernelClassifier(batch_size=100, max_iter=1).fit(*digits)
    assert capsys.readouterr().out == ""
    BoostedExpmKernelClassifier(batch_size=100, max_iter=1, verbose=True).fit(*digits)
    [line] = capsys.readouterr().out.splitlines()
    assert line == "Keeping the Gram matrix (1 MB), since every round reads the Gram matrix."


@pytest.mark.parametrize("n_rows", [2000, 20_000])
@needs_glibc
def test_few_columns_build_no_large_gram_matrix(rng, monkeypatch, n_rows):
    sides, gram = [0], NamedKernel.gram
    monkeypatch.setattr(NamedKernel, "gram", lambda *a: sides.append(len(a[1])) or gram(*a))
    X = rng.standard_normal((n_rows, 32))
    y = X @ rng.standard_normal(32) + rng.standard_normal(n_rows)
    model = BoostedExpmKernelRegressor(random_state=0).fit(X[:3000], y[:3000])
    peak = peak_growth(lambda: model.fit(X, y))
    assert max(sides) < 512
    assert peak < 5 * X.nbytes + 10**7
    assert_allclose(model.coef_, np.linalg.lstsq(X, y)[0], atol=0.05)


@pytest.mark.parametrize("batch_size", [50, 2560])
@pytest.mark.parametrize(
    "settings",
    [{}, {"fit_intercept": False}, {"solver": "dual"}, {"class_weight": {0: 3, 1: 0, 2: 1}}],
    ids=lambda settings: "".join(settings),
)
def test_few_columns_give_the_model_of_the_gram_matrix(rng, monkeypatch, batch_size, settings):
    X = rng.standard_normal((200, 6)) * np.logspace(0, -2, 6) + 3
    X[:, 0] = X[:, 1]
    y = ((X[:, 1:4] - 3) / X[:, 1:4].std(axis=0) + rng.standard_normal((200, 3))).argmax(axis=1)
    model = BoostedExpmKernelClassifier(batch_size=batch_size, random_state=0, **settings)
    actual = model.fit(X, y).decision_function(X)
    monkeypatch.setattr(_plan, "MOST_FLOAT64_COLUMNS", 0)
    assert_allclose(actual, model.fit(X, y).decision_function(X), atol=1e-6)


def test_few_columns_may_have_one_batch_of_any_size(rng):
    X = rng.standard_normal((100_000, 3))
    assert BoostedExpmKernelRegressor(batch_size=len(X)).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.999
