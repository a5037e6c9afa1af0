"""Every CUDA path against the CPU: on a real GPU where there is one, and on a simulated one."""

import pickle
import subprocess
import sys

import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
    ConvSpectrumAnalyzer,
    MyrtleKernel,
    MyrtleRandomFeatures,
    SpectralNormProjector,
    ZCATransformer,
    analyze_model,
    project_model,
    spectral_norm_bound,
)
from sklearn_convkernel._runtime import device
from sklearn_convkernel._runtime.device import resolve_device
from sklearn_convkernel._runtime.precision import full_precision
from sklearn_convkernel.myrtle import _backends
from sklearn_convkernel.solvers import _batches
from tests.models import outputs, small_features
from tests.references import relative_error
from tests.simulated_cuda import simulated_cuda
from tests.spectrum.test_models import Network

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def flat_products(left, right):
    return left.reshape(len(left), -1).astype(float) @ right.reshape(len(right), -1).T


BOOSTED = {"batch_size": 100, "max_iter": 3}
MODELS = [
    ZCATransformer(),
    ZCATransformer(method="global"),
    ZCATransformer(normalize=True),
    ZCATransformer(n_components=8, solver="randomized"),
    MyrtleRandomFeatures(n_components=512),
    MyrtleRandomFeatures("myrtle10", n_components=64, invariance="dihedral", precision="float64"),
    BoostedExpmKernelRegressor(flow_time=1e9),
    BoostedExpmKernelRegressor(kernel="rbf", **BOOSTED),
    BoostedExpmKernelRegressor(kernel="laplacian"),
    BoostedExpmKernelRegressor(kernel="poly"),
    BoostedExpmKernelRegressor(kernel=flat_products, **BOOSTED),
    BoostedExpmKernelClassifier(class_weight="balanced", solver="dual", **BOOSTED),
    BoostedExpmKernelClassifier(features=small_features(), solver="primal", **BOOSTED),
    BoostedExpmKernelClassifier(augment=torch.fliplr, features=small_features(), max_iter=2),
    BoostedExpmKernelClassifier(preprocess=ZCATransformer(), features=MyrtleRandomFeatures()),
    ConvKernelClassifier(effort=0.1),
]


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def work_on_card(request):
    """Provides a GPU, and returns a function whose value grows whenever the GPU is used."""
    if request.param == "real":
        yield lambda: torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    else:
        with simulated_cuda() as mode:
            yield lambda: mode.n_operations_on_card


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(("n_images", "roomy"), [(120, False), (300, True)])
def test_auto_runs_on_the_gpu_and_gives_the_cpu_model(
    digits, work_on_card, keep, model, n_images, roomy
):
    keep("all" if roomy else "nothing")
    images, labels = digits[0][:n_images], digits[1][:n_images]
    at_start = work_on_card()
    expected = outputs(
        clone(model).set_params(random_state=0, device="cpu").fit(images, labels), images
    )
    assert work_on_card() == at_start

    model = clone(model).set_params(random_state=0).fit(images, labels)
    assert relative_error(outputs(model, images), expected) < 1e-3
    assert work_on_card() > at_start
    on_laptop = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    assert relative_error(outputs(on_laptop, images), expected) < 1e-3


@pytest.mark.parametrize("activation", ["gaussian", "relu"])
def test_the_exact_kernel_on_the_gpu_is_that_on_the_cpu(digits, work_on_card, activation):
    images, labels = digits[0][:20, :7], digits[1][:20]
    kernel = MyrtleKernel(activation=activation, final_activation=True, invariance="flip")
    model = BoostedExpmKernelRegressor(kernel=kernel, flow_time=100, device="cpu")
    at_start = work_on_card()
    expected = model.fit(images, labels).predict(images[:5])
    assert work_on_card() == at_start
    model.set_params(device="auto")
    assert relative_error(model.fit(images, labels).predict(images[:5]), expected) < 1e-3
    assert work_on_card() > at_start


def test_a_precomputed_kernel_on_the_gpu_gives_numpy(digits, work_on_card):
    gram = flat_products(digits[0], digits[0])
    model = BoostedExpmKernelRegressor(kernel="precomputed", random_state=0, **BOOSTED)
    expected = clone(model).set_params(device="cpu").fit(gram, digits[1]).predict(gram)
    gram, targets = torch.tensor(gram).to("cuda"), torch.tensor(digits[1]).to("cuda")
    assert relative_error(model.fit(gram, targets).predict(gram), expected) < 1e-8


@needs_gpu
def test_tf32_is_suspended_and_restored(digits, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32")
    single, double = (
        small_features(
            architecture="myrtle10", standardize=False, precision=precision
        ).fit_transform(digits[0])
        for precision in ("float32", "float64")
    )
    assert relative_error(single, double) < 2e-5
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("n_components", [2048, 200_000], ids=["kept", "streamed"])
def test_features_never_leave_the_gpu(digits, n_components):
    features = MyrtleRandomFeatures((64,), n_components=n_components)
    model = BoostedExpmKernelRegressor(features=features, batch_size=40, max_iter=2)
    images = digits[0][:100, 4, 4]
    with simulated_cuda() as mode:
        model.fit(images, digits[1][:100]).predict(images)
    # Only the coefficients are copied, 16 rows for the origin, the means and scales, and each
    # image's sketch in both calls.
    assert 18 * n_components < mode.n_values_to_host < 22 * n_components + 2 * 100 * 256


def test_a_rounds_batches_are_solved_together(digits, work_on_card, monkeypatch):
    counts, solve = [], _batches.solve_together
    monkeypatch.setattr(
        _batches, "solve_together", lambda *a: counts.append(len(a[0])) or solve(*a)
    )
    BoostedExpmKernelRegressor(batch_size=60, max_iter=2, early_stopping=False).fit(*digits)
    assert counts == [4, 4]


def test_auto_takes_the_triton_kernels_until_they_fail(monkeypatch):
    card, cpu = torch.device("cuda"), torch.device("cpu")
    monkeypatch.setattr(_backends, "_failures", {("exact", 0)})
    with simulated_cuda(gigabytes_per_second=320), monkeypatch.context() as patch:
        patch.setattr(_backends, "has_triton", lambda: True)
        assert MyrtleRandomFeatures()._choose_path() == (True, card)
        assert MyrtleKernel()._choose_path() == (True, cpu)
        assert MyrtleKernel(device="cuda")._choose_path() == (False, card)
    with simulated_cuda():
        assert MyrtleKernel()._choose_path() == (False, card)


def test_a_fit_on_a_slow_card_takes_its_features_from_the_cpu(digits):
    model = BoostedExpmKernelClassifier(features=small_features(), random_state=0)
    expected = clone(model).set_params(device="cpu").fit(*digits).decision_function(digits[0][:2])
    with simulated_cuda(gigabytes_per_second=1):
        assert relative_error(model.fit(*digits).decision_function(digits[0][:2]), expected) < 1e-3


def test_auto_leaves_a_card_that_torch_has_no_kernels_for(digits, monkeypatch):
    def ones(*arguments, device=None, real=torch.ones, **settings):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return real(*arguments, device=device, **settings)

    monkeypatch.setattr(torch, "ones", ones)
    with simulated_cuda() as mode, pytest.warns(UserWarning, match="no kernel image") as caught:
        BoostedExpmKernelClassifier(features=small_features()).fit(*digits)
    assert len(caught) == 1
    assert mode.n_operations_on_card == 0


def test_local_workers_take_the_cards_in_turn(monkeypatch):
    monkeypatch.setattr(device, "is_worker", lambda: True)
    monkeypatch.setattr(device, "local_worker_rank", lambda: 5)
    with simulated_cuda(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        assert resolve_device("auto") == torch.device("cuda:1")


def test_users_code_can_read_the_older_tf32_flags(digits, work_on_card):
    def read_flags(X):
        assert torch.backends.cudnn.allow_tf32
        return X

    model = BoostedExpmKernelRegressor(augment=read_flags, features=FunctionTransformer(read_flags))
    assert model.set_params(max_iter=1).fit(*digits).n_iter_ == 1


def test_tf32_stays_off_until_the_last_thread_is_done_and_then_inherits_as_before():
    script = """
import threading, torch
from sklearn_convkernel._runtime import precision
conv, seen = torch.backends.cudnn.conv, []

def inherited():
    torch.backends.fp32_precision = "ieee"
    value, torch.backends.fp32_precision = conv.fp32_precision, "none"
    return value, conv.fp32_precision, torch.backends.cudnn.allow_tf32

before, started, ended = inherited(), threading.Event(), threading.Event()
def other():
    precision._hold("cuda"); started.set(); ended.wait()
    seen.append(conv.fp32_precision); precision._release()

precision._hold("cuda")
(thread := threading.Thread(target=other)).start(); started.wait()
precision._release(); ended.set(); thread.join()
assert seen == ["ieee"] and inherited() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_reports_on_the_gpu_are_those_on_the_cpu(digits, work_on_card):
    def reports(device):
        settings = {"effort": 0.05, "device": device, "random_state": 0}
        classifier = ConvKernelClassifier(**settings).fit(*digits, sample_weight=1 + digits[1])
        regressor = ConvKernelRegressor(kernel="rbf", **settings).fit(*digits)
        return classifier.predict_proba(digits[0]), *regressor.predict(digits[0], return_std=True)

    for actual, expected in zip(reports("auto"), reports("cpu"), strict=True):
        assert relative_error(actual, expected) < 1e-3


@needs_gpu
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_heat_maps_and_the_module_on_the_gpu_are_those_on_the_cpu(digits, kernel):
    model = ConvKernelClassifier(effort=0.1, kernel=kernel, device="cpu").fit(*digits)
    images = digits[0][:20]
    maps, scores = model.explain(images), model.decision_function(images)
    assert relative_error(model.set_params(device="cuda").explain(images), maps) < 2e-2
    with full_precision(torch.device("cuda")):
        actual = model.to_torch().cuda()(torch.tensor(images).cuda())
    assert relative_error(actual.cpu().numpy(), scores) < 1e-4


@needs_gpu
def test_a_fit_gives_its_memory_back(digits):
    model = BoostedExpmKernelClassifier(features=MyrtleRandomFeatures())
    model.fit(*digits)  # The libraries keep workspaces from their first use.
    before = torch.cuda.memory_reserved()
    model.set_params(features__n_components=10**5).fit(*digits)
    assert torch.cuda.memory_reserved() <= before


def test_the_simulation_catches_what_cuda_would():
    with simulated_cuda():
        on_card = torch.ones(3, device=resolve_device("auto"))[1:] * 2
        with pytest.raises(RuntimeError, match="cuda and on cpu"):
            on_card + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            on_card.numpy()
        assert on_card.cpu().numpy().tolist() == [2, 2]


@pytest.mark.parametrize("size", [4, 20])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize(
    "model",
    [
        ConvSpectrumAnalyzer(method="exact", n_values=2),
        ConvSpectrumAnalyzer(method="optimal_circulant"),
        SpectralNormProjector(method="alternating", max_iter=2),
        SpectralNormProjector(method="nearest", max_iter=9),
    ],
    ids=repr,
)
def test_spectra_on_the_gpu_are_those_on_the_cpu(rng, work_on_card, model, mode, size):
    bank = rng.standard_normal((3, 3, 3, 3))
    model = clone(model).set_params(input_size=size, padding_mode=mode)
    on_cpu = clone(model).set_params(device="cpu")
    expected, at_start = on_cpu.fit_transform(bank), work_on_card()
    assert relative_error(model.fit_transform(bank), expected) < 1e-5
    assert work_on_card() > at_start
    if isinstance(model, ConvSpectrumAnalyzer):
        assert relative_error(model.spectral_norm_bounds_, on_cpu.spectral_norm_bounds_) < 1e-5


def test_a_model_on_the_cpu_is_capped_on_the_gpu_and_stays_where_it_is(work_on_card):
    model, example = Network(), torch.zeros(1, 2, 6, 6)
    capped = project_model(model, example, fold_batchnorm=True)
    assert work_on_card() > 0
    assert capped.down.weight.device.type == "cpu"
    assert 0.99 < max(row.upper for row in analyze_model(capped, example, fold_batchnorm=True)) <= 1


def test_the_penalty_stays_on_the_gpu(rng, work_on_card):
    weight = torch.tensor(rng.standard_normal((3, 3, 3, 3)))
    bound = spectral_norm_bound(weight.to("cuda").requires_grad_())
    assert bound.device.type == "cuda"
    assert bound.item() == pytest.approx(spectral_norm_bound(weight).item())
