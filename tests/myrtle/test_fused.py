import numpy as np
import pytest
import torch
from joblib import Parallel, delayed, parallel_config
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from sklearn_convkernel import MyrtleKernel, MyrtleRandomFeatures
from sklearn_convkernel.myrtle import _threads
from tests.references import relative_error


def assert_backends_agree(images, architecture, **settings):
    fused, plain = (
        MyrtleRandomFeatures(
            architecture,
            backend=backend,
            device="cpu",
            data_format="channels_first",
            standardize=False,
            random_state=0,
            **settings,
        ).fit_transform(images)
        for backend in ("fused", "torch")
    )
    assert relative_error(fused, plain) < 1e-5


every_shape = pytest.mark.parametrize(
    "shape",
    [
        (3, 32, 32),
        (1, 28, 28),
        (3, 7, 13),
        (13, 5, 2),
        (2, 1, 9),
        (1, 1, 1),
        (4, 33, 3),
        (1, 51, 66),
    ],
)
NEW_STEPS = {"filters": "adapted", "windows": ("mean", "quadrants", "max")}


@every_shape
def test_fused_equals_torch_with_adapted_filters_and_windows(rng, shape):
    assert_backends_agree(rng.standard_normal((19, *shape)), "auto", n_components=300, **NEW_STEPS)


@pytest.mark.parametrize("architecture", ["myrtle5", "myrtle7", "myrtle10", "myrtle11", "myrtle15"])
@every_shape
def test_fused_equals_torch(rng, architecture, shape):
    assert_backends_agree(rng.standard_normal((19, *shape)), architecture, n_components=300)


@pytest.mark.parametrize("invariance", ["flip", "dihedral"])
@pytest.mark.parametrize("shape", [(2, 8, 8), (2, 9, 9), (2, 6, 11)])
@pytest.mark.parametrize("n_images", [2, 19])
def test_fused_makes_the_views_that_torch_does(rng, invariance, shape, n_images):
    images = rng.standard_normal((n_images, *shape))
    assert_backends_agree(images, "auto", n_components=900, invariance=invariance, **NEW_STEPS)


@pytest.mark.parametrize("seed", range(40))
def test_fused_equals_torch_on_random_layouts(seed):
    rng = np.random.default_rng(seed)
    layout = []
    for width in rng.integers(1, 10, size=rng.integers(1, 5)):
        layout += (
            [width, str(rng.choice(["pool", "blur", "stride"]))] if rng.random() < 0.6 else [width]
        )
    images = rng.standard_normal((rng.integers(1, 36), *rng.integers(1, [5, 14, 14])))
    invariance = rng.choice([None, "flip", "dihedral"])
    assert_backends_agree(
        images,
        layout,
        n_components=rng.integers(60, 99),
        invariance=invariance,
        **(NEW_STEPS if seed % 2 else {}),
    )


def threads_used(**settings):
    """The sizes of the thread pools that a transform uses: none, unless it is fused."""
    sizes, pool = set(), _threads.thread_pool
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_threads, "thread_pool", lambda size: sizes.add(size) or pool(size))
        MyrtleRandomFeatures(device="cpu", **settings).fit_transform(np.ones((2, 4, 4)))
    return sizes


def test_fused_is_the_default_on_a_cpu_also_for_float64_images():
    assert threads_used() == {torch.get_num_threads()}
    assert threads_used(precision="float64") == threads_used(backend="torch") == set()


@pytest.mark.parametrize("limit", [1, 3])
def test_follows_threadpoolctl(limit):
    torch.get_num_threads()  # torch sets its own count when first asked.
    with threadpool_limits(limit):
        assert threads_used() == {limit}


def test_follows_joblib(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with parallel_config("loky", inner_max_num_threads=1):
        assert Parallel(2)([delayed(threads_used)()]) == [{1}]


@pytest.mark.parametrize("model", [MyrtleRandomFeatures(random_state=0), MyrtleKernel()], ids=repr)
def test_the_number_of_threads_has_no_effect(digits, model):
    results = []
    for limit in (1, 3):
        with threadpool_limits(limit):
            results.append(model.set_params(device="cpu").fit_transform(digits[0][:50]))
    assert_array_equal(*results)
