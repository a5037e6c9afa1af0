import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from sklearn_convkernel import ConvSpectrumAnalyzer
from tests.spectrum.references import jacobian, periodic_matrix, seeded, singular_values

EXAMPLE_B = np.arange(1, 25).reshape(2, 2, 2, 3) % 5 - 2


@pytest.mark.parametrize(
    ("method", "values", "squared_error", "filter_free"),
    [
        ("exact", [5.538511, 4.296052, 2.712415, 1.872108, 0.082766], 0, 0),
        ("circulant", [6, 3.753688, 3.753688, 1.705822, 1.705822], 10 / 60, 1 / 4),
        ("optimal_circulant", [5.2, 3.353922, 3.353922, 1.109598, 1.109598], 8 / 60, 1 / 5),
    ],
)
def test_the_filter_one_two_three(method, values, squared_error, filter_free):
    analyzer = ConvSpectrumAnalyzer((5,), method=method).fit([[[1, 2, 3]]])
    assert_allclose(analyzer.singular_values_, [values], atol=1e-6)
    assert analyzer.error_bound_**2 == pytest.approx([squared_error])
    assert analyzer.filter_free_error_bound_**2 == pytest.approx(filter_free)


@pytest.mark.parametrize(
    ("method", "top", "squared_distance"),
    [("circulant", 9.632438, 214), ("optimal_circulant", 7.303274, 145.7)],
)
def test_an_even_oblong_filter(request, either_route, method, top, squared_distance):
    analyzer = ConvSpectrumAnalyzer((4, 5), method=method).fit(EXAMPLE_B)
    upper = 8.890362 if "as small" in request.node.name else 9.932229
    assert analyzer.singular_values_[0, 0] == pytest.approx(top)
    assert analyzer.error_bound_**2 == pytest.approx([squared_distance / 706])
    assert_allclose(analyzer.spectral_norm_bounds_, [[8.890362, upper]], rtol=1e-6)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize(
    ("taps", "size", "norm", "circulant_norm"),
    [
        ([2, -1, 2], (3,), 3.828427, 3),
        ([3, 3, -1], (4,), 5.096981, 5),
        ([4, -1, 4], (7,), 8.391036, 8.207751),
        ([4, 2, -1], (8,), 5.465472, 5.430035),
        (np.outer([1, 0, -1], [1, 0, -1]), (6, 6), 3.246980, 3),
    ],
)
def test_the_interval_holds_where_the_circulant_is_too_low(taps, size, norm, circulant_norm):
    analyzer = ConvSpectrumAnalyzer(size, method="circulant").fit(np.array([[taps]]))
    assert analyzer.singular_values_[0, 0] == pytest.approx(circulant_norm)
    assert analyzer.spectral_norm_ == pytest.approx([norm])
    assert analyzer.spectral_norm_bounds_[0, 1] > norm - 1e-6


@pytest.mark.parametrize("method", ["circulant", "optimal_circulant"])
def test_a_corner_tap_attains_the_filter_free_bound(method):
    corner = np.zeros((1, 1, 4, 4))
    corner[..., -1, -1] = 1
    analyzer = ConvSpectrumAnalyzer(8, method=method).fit(corner)
    expected = (2 * 14) ** 0.5 / (6 if method == "circulant" else 8)
    assert [*analyzer.error_bound_, analyzer.filter_free_error_bound_] == pytest.approx(
        2 * [expected]
    )


def test_small_values_keep_their_digits():
    layer = seeded(nn.Conv2d(6, 6, 3, padding=1).double())
    mixing = np.linalg.qr(np.random.default_rng(1).standard_normal((6, 6))).Q * np.logspace(
        0, -9, 6
    )
    layer.weight.data = torch.einsum("ab,bchw->achw", torch.tensor(mixing), layer.weight.data)
    values = ConvSpectrumAnalyzer(6, method="circulant").fit_transform(layer)[0]
    assert_allclose(values, singular_values(periodic_matrix(layer, (6, 6))), rtol=1e-5)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("symmetric", [False, True])
def test_the_largest_values_without_the_matrix_include_repeated_ones(groups, symmetric):
    layer = seeded(nn.Conv2d(2, 4, 3, padding=1, groups=groups).double())
    if symmetric:
        layer.weight.data = layer.weight.data + layer.weight.data.mT
        layer.weight.data = layer.weight.data + layer.weight.data.flip(2, 3)
    expected = singular_values(jacobian(layer, (22, 22)))
    analyzer = ConvSpectrumAnalyzer(22, method="exact", n_values=6).fit(layer)
    assert analyzer.filter_free_error_bound_ == np.inf
    assert_allclose(analyzer.singular_values_, [expected[:6]], rtol=1e-5)


def test_auto_is_exact_where_that_is_cheap(rng):
    bank = rng.standard_normal((4, 4, 3, 3))
    assert ConvSpectrumAnalyzer(8).fit(bank).method_ == "exact"
    assert ConvSpectrumAnalyzer(64).fit(bank).method_ == "circulant"
    assert ConvSpectrumAnalyzer(24, n_values=1).fit(bank).method_ == "exact"
    assert ConvSpectrumAnalyzer(64, padding_mode="circular").fit(bank).method_ == "exact"


@pytest.mark.parametrize("method", ["exact", "circulant", "optimal_circulant"])
def test_a_stack_equals_its_filters_in_every_form(rng, either_route, method):
    stack = rng.standard_normal((5, 2, 3, 3, 3)) * np.logspace(-200, 200, 5).reshape(5, 1, 1, 1, 1)
    analyzer = ConvSpectrumAnalyzer((6, 6), method=method)
    singles = [pickle.loads(pickle.dumps(analyzer.fit(bank))) for bank in stack]
    analyzer.fit(stack)
    for name in ("singular_values_", "spectral_norm_", "spectral_norm_bounds_", "error_bound_"):
        expected = np.concatenate([getattr(single, name) for single in singles])
        assert_allclose(getattr(analyzer, name), expected, rtol=1e-8)
    for form in (stack.reshape(5, -1), list(stack), torch.tensor(stack), list(torch.tensor(stack))):
        assert_array_equal(analyzer.transform(form), analyzer.singular_values_)


def test_weights_after_a_layer_get_its_geometry():
    for layer in (nn.Conv1d(2, 3, 4, stride=2), nn.Linear(20, 5)):
        analyzer = ConvSpectrumAnalyzer(12).fit(layer)
        assert_array_equal(analyzer.transform(layer.weight), analyzer.singular_values_)
    assert_allclose(analyzer.singular_values_, [singular_values(layer.weight.detach())], rtol=1e-5)


def test_the_norm_is_that_of_the_weights_as_they_were_in_fit(rng):
    bank = rng.standard_normal((2, 2, 3, 3))
    analyzer = ConvSpectrumAnalyzer(4).fit(bank)
    bank *= 2
    analyzer.set_params(input_size=9, stride=2)
    assert analyzer.spectral_norm_ == pytest.approx(analyzer.singular_values_[:, 0])
    assert analyzer.fit(bank).spectral_norm_ == pytest.approx(analyzer.singular_values_[:, 0])


@pytest.mark.parametrize("size", [2, 40])
def test_a_zero_filter_has_norm_zero(size):
    analyzer = ConvSpectrumAnalyzer(size).fit(np.zeros((2, 2, 3, 3)))
    for name in ("singular_values_", "spectral_norm_", "spectral_norm_bounds_", "error_bound_"):
        assert not getattr(analyzer, name).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_is_read_exactly_and_gives_float32(dtype):
    weight = nn.Parameter(seeded(nn.Conv2d(2, 2, 3)).weight.to(dtype))
    values = ConvSpectrumAnalyzer(4).fit_transform(weight)
    assert values.dtype == np.float32
    assert_array_equal(values, np.float32(ConvSpectrumAnalyzer(4).fit_transform(weight.double())))


def test_transposed_same_padding_multiplies_the_size():
    layer = seeded(nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1).double())
    values = ConvSpectrumAnalyzer(4, stride=2, transposed=True).fit_transform(layer.weight)
    assert_allclose(values, [singular_values(jacobian(layer, (4, 4)))])


def test_a_fit_on_a_linear_layer_takes_its_weight_as_an_array():
    layer = torch.nn.Linear(5, 4)
    analyzer = ConvSpectrumAnalyzer().fit(layer)
    assert_allclose(analyzer.transform(layer.weight.detach().numpy()), analyzer.singular_values_)
