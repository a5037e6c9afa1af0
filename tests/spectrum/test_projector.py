import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn

from sklearn_convkernel import ConvSpectrumAnalyzer, SpectralNormProjector, spectral_norm_bound
from tests.spectrum.references import jacobian, seeded, true_norm

RING = {"input_size": (8,), "padding_mode": "circular"}


@pytest.mark.parametrize(
    ("method", "expected", "distance"),
    [("alternating", [0.168001, 0.895387, 1.936612], 1.744473), ("nearest", [0, 1, 2], 3**0.5)],
)
def test_the_limits_for_the_filter_one_two_three(method, expected, distance):
    projector = SpectralNormProjector(3, method=method, tol=1e-8, max_iter=2000, **RING)
    assert_allclose(projector.fit_transform([[[1, 2, 3]]]), [[expected]], atol=2e-4)
    assert projector.distance_ == pytest.approx([distance])
    assert projector.relative_distance_ == pytest.approx([distance / 14**0.5])


def test_one_alternating_step_is_sedghis_and_is_then_scaled_under_the_cap():
    projector = SpectralNormProjector(3, method="alternating", max_iter=1, **RING)
    step = np.array([[[0.381328, 1.137655, 2.179463]]])
    assert_allclose(projector.fit_transform([[[1, 2, 3]]]), step * 3 / 3.698446, atol=1e-6)
    assert_allclose(projector.norm_history_, [[6, 3.698446]], atol=1e-6)
    assert projector.n_iter_ == 1


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
def test_nearest_is_within_tol_of_a_general_solver(mode):
    layer = seeded(nn.Conv1d(2, 2, 3, padding=1, padding_mode=mode).double())
    start, cap = layer.weight.detach().numpy().ravel().copy(), 0.6 * true_norm(layer, (5,))
    projector = SpectralNormProjector(cap, input_size=5, method="nearest").fit(layer)
    basis = []
    for unit in torch.eye(12):
        layer.weight.data.copy_(unit.view(2, 2, 3))
        basis.append(jacobian(layer, (5,)))

    def room(weights):
        return cap - np.linalg.svd(np.tensordot(weights, basis, 1), compute_uv=False)

    constraints = {"type": "ineq", "fun": room}
    best = minimize(lambda w: np.sum((w - start) ** 2), start / 2, constraints=constraints)
    assert room(best.x).min() > -1e-4
    assert 1 - 1e-3 < projector.distance_[0] / best.fun**0.5 < 1 + projector.tol


@pytest.mark.parametrize("input_size", [None, 16])
def test_halving_ends_near_the_cap_in_few_steps_and_moves_less_than_rescaling(input_size):
    layer = seeded(nn.Conv2d(4, 4, 3, padding=1))
    cap = true_norm(layer, (16, 16)) / 2
    projector = SpectralNormProjector(cap, input_size=input_size)
    assert 0.97 * cap < true_norm(projector.fit_transform(layer), (16, 16)) <= cap
    assert projector.n_iter_ < 12
    assert projector.relative_distance_ < 0.4
    assert projector.norm_history_.shape == (1, projector.n_iter_ + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("input_size", [None, 4, 50])
@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
def test_an_identity_meets_a_cap_of_one(mode, input_size, dtype):
    layer = nn.Conv2d(3, 3, 3, padding=1, padding_mode=mode, dtype=dtype)
    nn.init.dirac_(layer.weight)
    capped = SpectralNormProjector(input_size=input_size).fit_transform(layer)
    assert torch.equal(capped.weight, layer.weight)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_rotation_of_the_channels_is_barely_touched(rng, mode):
    bank = np.zeros((6, 6, 3, 3), np.float32)
    bank[..., 1, 1] = np.linalg.qr(rng.standard_normal((6, 6))).Q
    assert SpectralNormProjector(padding_mode=mode).fit(bank).relative_distance_ < 1e-5


@pytest.mark.parametrize("side", [4, 5])
def test_a_valid_head_is_capped_by_its_true_norm(side):
    head = seeded(nn.Conv2d(32, 1, 4))
    capped = SpectralNormProjector(input_size=side).fit_transform(head)
    assert 0.999 < true_norm(capped, (side, side)) <= 1


def test_a_linear_layer_has_its_singular_values_clipped():
    layer = seeded(nn.Linear(12, 7).double())
    left, values, right = np.linalg.svd(layer.weight.detach().numpy(), full_matrices=False)
    for method in ("extrapolated", "alternating", "nearest"):
        capped = SpectralNormProjector(3, method=method).fit_transform(layer)
        assert_allclose(capped.weight.detach(), left * values.clip(max=3) @ right, atol=1e-7)


def test_taps_that_never_meet_the_image_do_not_count():
    layer = seeded(nn.Conv2d(300, 300, 3, padding=9, dilation=9))
    expected = torch.linalg.matrix_norm(layer.weight[..., 1, 1], 2).item()
    assert spectral_norm_bound(layer, 8).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cap", [1e-7, 1.0])
def test_the_cap_holds_after_rounding_to_half_precision(dtype, cap):
    layer = seeded(nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular")).to(dtype)
    projector = SpectralNormProjector(cap, input_size=6)
    capped = projector.fit_transform(layer)
    assert capped.weight.dtype == dtype
    assert 0.97 * (cap == 1) <= true_norm(capped, (6, 6)) <= cap
    assert_array_equal(projector.transform(layer.weight), capped.weight.detach().float())


def test_the_input_and_filters_under_the_cap_are_left_alone(rng):
    stack = rng.standard_normal((3, 2, 2, 3, 3)).astype(np.float32)
    stack[0], stack[1] = 0, stack[1] / 100
    before = stack.copy()
    projector = SpectralNormProjector(filter_shape=(2, 2, 3, 3))
    capped = projector.fit_transform(stack)
    assert_array_equal(stack, before)
    assert_array_equal(capped[:2], stack[:2])
    assert list(projector.relative_distance_ > 0) == [False, False, True]
    assert not np.shares_memory(projector.transform(stack[:2]), stack)


def test_a_layer_gives_a_copy_with_its_bias_and_no_trace_of_the_work():
    layer = seeded(nn.Conv2d(2, 2, 3))
    capped = SpectralNormProjector().fit_transform(layer)
    assert torch.equal(layer.weight, seeded(nn.Conv2d(2, 2, 3)).weight)
    assert torch.equal(capped.bias, layer.bias)
    assert capped.weight.is_leaf
    assert capped.weight.requires_grad
    assert capped.training


@pytest.mark.parametrize("method", ["extrapolated", "alternating", "nearest"])
def test_a_filter_gets_the_same_result_in_any_company(rng, either_route, method):
    stack = rng.standard_normal((4, 2, 2, 3, 3)) * np.array([0.01, 0.2, 1, 1e150]).reshape(
        4, 1, 1, 1, 1
    )
    projector = SpectralNormProjector(input_size=(5, 5), method=method, max_iter=15)
    together = projector.fit_transform(stack)
    assert_allclose(together[:3], [projector.transform(bank) for bank in stack[:3]], atol=1e-8)
    assert (projector.certified_norm_ <= 1).all()


def test_both_classes_in_a_search(rng):
    labels = np.arange(40) % 2
    stack = rng.standard_normal((40, 1, 1, 3, 3)) * (1 + 9 * labels).reshape(-1, 1, 1, 1, 1)
    steps = SpectralNormProjector(input_size=(4, 4)), ConvSpectrumAnalyzer((4, 4))
    grid = {"spectralnormprojector__max_norm": [0.1, 100], "convspectrumanalyzer__n_values": [1, 2]}
    search = GridSearchCV(make_pipeline(*steps, LogisticRegression()), grid, cv=2).fit(
        stack, labels
    )
    assert search.best_params_["spectralnormprojector__max_norm"] == 100
    assert search.best_score_ > 0.9


def test_layers_pass_through_a_pipeline():
    layers = [seeded(nn.Conv2d(2, 2, 3, stride=2), seed) for seed in range(2)]
    spectra = make_pipeline(SpectralNormProjector(), ConvSpectrumAnalyzer(16)).fit_transform(layers)
    assert_allclose(spectra[:, 0], 0.98, atol=0.02)


def test_a_list_of_unlike_layers_is_capped_and_analysed():
    layers = [*map(seeded, (nn.Conv2d(2, 3, 3), nn.Conv2d(3, 2, 2, stride=2), nn.Linear(5, 4)))]
    steps = make_pipeline(SpectralNormProjector(0.5, input_size=6), ConvSpectrumAnalyzer(6))
    spectra = steps.fit_transform(layers)
    assert np.count_nonzero(spectra, axis=1).tolist() == [48, 18, 4]
    for norms in (spectra[:, 0], steps[0].certified_norm_, steps[1].spectral_norm_):
        np.testing.assert_allclose(norms, 0.5, rtol=0.01)
    np.testing.assert_allclose(steps.transform(layers), spectra)
