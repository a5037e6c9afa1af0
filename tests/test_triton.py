"""The fused CUDA paths: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from sklearn_convkernel import MyrtleKernel, MyrtleRandomFeatures
from sklearn_convkernel._runtime.device import resolve_device, to_numpy, to_tensor
from sklearn_convkernel.myrtle import _backends
from sklearn_convkernel.myrtle._layout import trace_layers
from sklearn_convkernel.myrtle.exact import _gram
from sklearn_convkernel.myrtle.features import _features, _torch_networks
from sklearn_convkernel.myrtle.features._windows import Windows
from tests.references import myrtle_gram, relative_error

pytest.importorskip("triton")

from sklearn_convkernel.myrtle.exact import _cuda_stages
from sklearn_convkernel.myrtle.features import _cuda_networks


@pytest.fixture
def fused(monkeypatch):
    """Turns an estimator into one that runs the Triton kernels."""
    monkeypatch.setattr(_backends, "_failures", set())
    if not torch.cuda.is_available():
        for user, backend in ((_features, _cuda_networks), (_gram, _cuda_stages)):

            def load(subject, fused, device, backend=backend):
                return backend if fused else _backends.load_backend(subject, fused, device)

            monkeypatch.setattr(user, "load_backend", load)
    return lambda model: clone(model).set_params(backend="fused", precision="float32")


@pytest.mark.parametrize(
    ("layout", "shape", "names"),
    [
        ((1, 2, "pool", 3), (3, 2, 5, 3), ("mean",)),
        ((2, "blur", 1, "blur"), (2, 1, 11, 5), ("mean", "quadrants", "max")),
        ((1, "blur", 4), (2, 2, 1, 4), ("max",)),
        ((2, "stride", 1, "stride"), (2, 2, 19, 6), ("mean",)),
        ((3,), (130, 2, 1, 3), ("quadrants",)),
    ],
    ids=["pool", "blur", "signal", "stride", "two blocks of images"],
)
def test_networks_agree_with_float64_whatever_the_free_memory(monkeypatch, layout, shape, names):
    layers = trace_layers(layout, *shape[1:])
    windows = Windows.of(names, *layers[-1].output_sides)
    shapes = [shape, *[(2, at.out_channels, at.in_channels, 3, 3) for at in layers]]
    shapes += [(2, at.out_channels) for at in layers]

    def run(function, dtype):
        random, device = np.random.default_rng(0), resolve_device("auto")
        images, *weights = (to_tensor(random.standard_normal(at), device, dtype) for at in shapes)
        return to_numpy(
            function(images, weights[: len(layers)], weights[len(layers) :], layers, windows)
        )

    actual = run(_cuda_networks._run_fused, np.float32)
    assert relative_error(actual, run(_torch_networks.run_in_one_piece, np.float64)) < 1e-6
    monkeypatch.setattr(_cuda_networks, "gpu_tile_bytes", lambda device: 1)
    assert_array_equal(run(_cuda_networks._run_fused, np.float32), actual)


GUARDED = [
    (MyrtleRandomFeatures((1, "pool", 2), n_components=4, random_state=0), _cuda_networks, "_pool"),
    (MyrtleKernel((1,)), _cuda_stages, "_run_stage"),
]


def wrong_at_the_end(result):
    result[-1] *= 1.01
    return result


def uncompilable(result):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("model", "module", "name"), GUARDED, ids=["features", "exact"])
@pytest.mark.parametrize(
    ("fault", "message"), [(wrong_at_the_end, "other values"), (uncompilable, "C compiler")]
)
def test_a_faulty_kernel_warns_once_and_gives_way(
    rng, fused, monkeypatch, model, module, name, fault, message
):
    images, launch = rng.standard_normal((3, 2, 2)), getattr(module, name)
    expected = clone(model).set_params(precision="float64").fit_transform(images)
    assert relative_error(fused(model).fit_transform(images), expected) < 1e-5
    monkeypatch.setattr(module, name, lambda *arguments: fault(launch(*arguments)))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        results = [fused(model).fit_transform(images) for _ in range(2)]
    assert [message in str(warning.message) for warning in caught] == [True]
    assert max(relative_error(result, expected) for result in results) < 1e-5


@pytest.mark.parametrize(
    ("layout", "shape", "settings"),
    [
        ((1, 1, "pool", 1), (2, 3, 5), {"activation": "gaussian", "bias": 0.3}),
        ((1, "pool", 1), (1, 2, 3), {"activation": "relu", "bias": 0}),
        ((1,), (1, 1, 35), {"activation": "gaussian", "bias": 0}),
        (
            (1, "pool", 1),
            (1, 1, 2),
            {"activation": "gaussian", "bias": 0, "invariance": "dihedral"},
        ),
    ],
    ids=["odd sides", "relu", "several warps", "transposed views"],
)
def test_the_exact_kernel_gives_the_definition(rng, fused, layout, shape, settings):
    images = rng.standard_normal((2, *shape))
    images[0, ..., 2:] = 0
    actual = fused(
        MyrtleKernel(layout, scale_channels=False, data_format="channels_first", **settings)
    )(images)
    assert_allclose(actual, myrtle_gram(images, layout, **settings), rtol=1e-5)


@pytest.mark.parametrize("sides", [(1, 257), (257, 1)])
def test_very_long_images_are_left_to_torch(rng, fused, monkeypatch, sides):
    monkeypatch.setattr(_cuda_stages, "run_stage", None)
    images = rng.standard_normal((2, 1, *sides))
    actual = fused(MyrtleKernel((1,), scale_channels=False, data_format="channels_first"))(images)
    assert_allclose(actual, myrtle_gram(images, (1,), "gaussian", 0.3), rtol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (MyrtleRandomFeatures(invariance="dihedral", random_state=0), 1e-4),
        (MyrtleRandomFeatures("myrtle5", random_state=0), 1e-4),
        (MyrtleRandomFeatures("myrtle10", n_components=1024, random_state=0), 1e-4),
        (MyrtleKernel(), 1e-5),
        (MyrtleKernel(activation="relu"), 1e-5),
    ],
    ids=repr,
)
def test_full_size_images_agree_with_float64_and_from_run_to_run(rng, fused, model, tolerance):
    images = rng.standard_normal((40, 32, 32, 3))
    expected = clone(model).set_params(precision="float64").fit_transform(images)
    actual = fused(model).fit_transform(images)
    assert relative_error(actual, expected) < tolerance
    assert_array_equal(fused(model).fit_transform(images), actual)


def test_the_kernels_compile_for_turing_and_hopper_and_the_features_do_not_spill(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compilers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.triton_compiler", capability, layout],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for capability, layout in (("75", "(32, 'pool', 32)"), ("90", "(2, 'stride', 8, 'blur')"))
    ]
    for printed in [compiler.communicate()[0] for compiler in compilers]:
        names, _, spilled = np.array([line.split() for line in printed.splitlines()]).T
        assert names.tolist()[:4] == ["convolve", "convolve", "pool_windows", "run_stage"]
        assert spilled[:3].tolist() == ["0"] * 3
