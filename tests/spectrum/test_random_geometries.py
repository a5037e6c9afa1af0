"""Properties that must hold for every layer, against the matrix of the real torch layer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from sklearn_convkernel import ConvSpectrumAnalyzer, SpectralNormProjector, spectral_norm_bound
from tests.spectrum.references import (
    MODES,
    distance,
    jacobian,
    mean_over_shifts,
    periodic_matrix,
    random_layer,
    runs,
    seeded,
    singular_values,
    true_norm,
)

SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_spectra_are_those_of_the_matrices_and_their_error_bounds_hold(seed):
    layer, size = random_layer(seed)
    expected = singular_values(jacobian(layer, size))
    exact, periodic, optimal = (
        ConvSpectrumAnalyzer(size, method=method).fit(layer)
        for method in ("exact", "circulant", "optimal_circulant")
    )
    assert_allclose(exact.singular_values_, [expected], atol=1e-10)
    if not layer.transposed:
        on_torus = singular_values(periodic_matrix(layer, size))
        assert_allclose(periodic.singular_values_, [on_torus], atol=1e-10)
    for analyzer in (periodic, optimal) if expected[0] else ():
        error = distance(analyzer.singular_values_[0], expected) / np.linalg.norm(expected)
        assert error - 1e-7 <= analyzer.error_bound_[0] <= analyzer.filter_free_error_bound_ + 1e-7
    assert optimal.error_bound_ <= periodic.error_bound_ + 1e-7


@pytest.mark.parametrize("mode", sorted(set(MODES)))
@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "size"),
    [
        ((3, 3), 1, 1, (4, 5)),
        ((3, 5), 2, 1, (4, 6)),
        ((3, 1), 3, 2, (6, 3)),
        ((5, 3), 1, 1, (3, 2)),
    ],
)
def test_the_optimal_circulant_is_the_mean_over_shifts(mode, taps, stride, dilation, size):
    padding = [dilation * (side - 1) // 2 for side in taps]
    layer = seeded(nn.Conv2d(2, 3, taps, stride, padding, dilation, padding_mode=mode).double())
    matrix, nearest = jacobian(layer, size), mean_over_shifts(layer, size)
    analyzer = ConvSpectrumAnalyzer(size, method="optimal_circulant").fit(layer)
    assert_allclose(analyzer.singular_values_, [singular_values(nearest)], atol=1e-10)
    expected = np.linalg.norm(matrix - nearest) / np.linalg.norm(matrix)
    assert analyzer.error_bound_ == pytest.approx([expected], abs=1e-7)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_norm_is_right_and_inside_its_interval(seed):
    layer, size = random_layer(seed)
    analyzer = ConvSpectrumAnalyzer(size, method="circulant").fit(layer)
    expected = true_norm(layer, size)
    [[lower, upper]] = analyzer.spectral_norm_bounds_
    assert analyzer.spectral_norm_ == pytest.approx([expected], rel=1e-5)
    assert lower <= expected <= upper * (1 + 1e-15)
    assert spectral_norm_bound(layer, size).item() == pytest.approx(upper, rel=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bound_for_all_sizes_holds_at_many(seed):
    layer, size = random_layer(seed)
    bound = spectral_norm_bound(layer).item()
    for other in [size, *((side,) * len(size) for side in range(1, (40, 8, 4)[len(size) - 1]))]:
        assert not runs(layer, other) or true_norm(layer, other) <= bound * (1 + 1e-15)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_cap_holds_and_a_capped_layer_stays(seed):
    layer, size = random_layer(seed)
    cap = 0.5 * true_norm(layer, size) or 1.0
    method = ("extrapolated", "alternating", "nearest")[seed % 3]
    projector = SpectralNormProjector(cap, input_size=size, method=method, max_iter=seed % 10)
    capped = projector.fit_transform(layer.float() if seed % 2 else layer)
    assert true_norm(capped, size) <= projector.certified_norm_[0] * (1 + 1e-15)
    assert projector.certified_norm_[0] <= cap
    assert_array_equal(projector.transform(capped).weight.detach(), capped.weight.detach())


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_with_settings_equal_the_layer(seed):
    layer, size = random_layer(seed)
    names = "stride", "padding", "padding_mode", "dilation", "groups", "transposed"
    settings = {name: getattr(layer, name) for name in (*names, "output_padding")}
    weights = layer.weight.detach().numpy()
    assert_array_equal(
        ConvSpectrumAnalyzer(size, method="circulant", **settings).fit_transform(weights),
        ConvSpectrumAnalyzer(size, method="circulant").fit_transform(layer),
    )
