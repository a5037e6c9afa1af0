import hashlib

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

from sklearn_convkernel import MyrtleRandomFeatures

IMAGE = np.arange(48.0).reshape(1, 4, 4, 3) % 7


def test_the_draw_is_pinned():
    """Saved models hold only their seed. If this fails, they no longer predict the same."""
    model = MyrtleRandomFeatures(n_components=8192, random_state=0).fit(IMAGE)
    weights = b"".join(model.get_filters(layer).astype("<f4").tobytes() for layer in range(4))
    assert model.seed_ == 2357136044
    assert hashlib.sha256(weights).hexdigest()[:32] == "a7279365cce1ca83573e3228901d9205"
    assert_allclose(
        model.transform(IMAGE)[0, -4:], [0.0047637, 0.0051907, 0.0147414, 0.0], atol=1e-6
    )


def test_weights_are_uniform_and_independent_between_layers():
    model = MyrtleRandomFeatures((4, 4), n_components=2000, random_state=1).fit(IMAGE)
    first, second = (model.get_filters(layer).ravel() / np.sqrt(3 / 36) for layer in range(2))
    assert kstest(first, "uniform", (-1, 2)).pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_more_networks_keep_the_first_ones():
    few, many = (MyrtleRandomFeatures(n_components=n, random_state=0).fit(IMAGE) for n in (24, 999))
    assert_array_equal(many.get_filters(2)[:3], few.get_filters(2))


def test_an_unseeded_model_keeps_its_networks_until_it_is_fitted_again():
    model = MyrtleRandomFeatures(n_components=64)
    first = model.fit_transform(IMAGE)
    assert_array_equal(model.transform(IMAGE), first)
    assert not np.allclose(model.fit_transform(IMAGE), first)
