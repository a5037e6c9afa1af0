import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
    MyrtleKernel,
    ZCATransformer,
)
from sklearn_convkernel.boosted import _base
from tests.models import small_features

NESTED = {"preprocess": ZCATransformer(), "features": small_features()}
MODELS = {
    "one solve": BoostedExpmKernelClassifier(**NESTED, class_weight="balanced"),
    "rounds": BoostedExpmKernelClassifier(**NESTED, batch_size=25, max_iter=4),
    "dual": BoostedExpmKernelRegressor(**NESTED, kernel="rbf", batch_size=25, max_iter=4),
    "exact": BoostedExpmKernelRegressor(kernel=MyrtleKernel((1,))),
    "one step": ConvKernelClassifier(effort=0.03),
    "one step regressor": ConvKernelRegressor(effort=0.03),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def results(model, X):
    """With the probabilities or the error bars."""
    if hasattr(model, "predict_proba"):
        return [model.decision_function(X), model.predict_proba(X)]
    return model.predict(X, return_std=True)


@every_model
@pytest.mark.parametrize("has_groups", [False, True])
def test_whole_weights_equal_repeated_rows_in_any_order(digits, rng, model, has_groups):
    images, labels, weights = digits[0][:80] / 255, digits[1][:80], rng.integers(4, size=80)
    groups, model = np.arange(80) // 8, clone(model).set_params(random_state=0)

    def fit(rows, weights):
        own = groups[rows] if has_groups else None
        model.fit(images[rows], labels[rows], sample_weight=weights, groups=own)
        return results(model, digits[0][80:120] / 255)

    order, repeated = rng.permutation(80), rng.permutation(np.repeat(np.arange(80), weights))
    assert_allclose(fit(order, weights[order]), fit(repeated, None), atol=1e-7)


@every_model
@pytest.mark.parametrize("is_large", [False, True])
def test_a_row_of_zero_weight_leaves_no_trace(digits, monkeypatch, model, is_large):
    if is_large:
        monkeypatch.setattr(_base, "MOST_MERGED_ROWS", 0)
    images, labels = digits[0][:80] / 255, digits[1][:80].copy()
    images[::7], labels[::7] = 123456.75, 3
    weights, model = np.float64(np.arange(80) % 7 > 0), clone(model).set_params(random_state=0)
    expected = results(model.fit(images[weights > 0], labels[weights > 0]), images[1:7])
    model.fit(images, labels, sample_weight=weights)
    assert_allclose(results(model, images[1:7]), expected, atol=1e-6)
    assert np.float64(123456.75).tobytes() not in pickle.dumps(model)


@pytest.mark.parametrize("batch_size", [1000, 2560, 10_000])
def test_a_long_flow_is_weighted_least_squares(rng, batch_size):
    X, weights = rng.standard_normal((5000, 3)), rng.exponential(size=5000)
    y = X @ [1, 2, 3] + 3 * (weights > 1) * X[:, 0]
    model = BoostedExpmKernelRegressor(
        flow_time=1e4, batch_size=batch_size, early_stopping=False, max_iter=3, random_state=0
    )
    expected = LinearRegression().fit(X, y, weights).coef_
    assert_allclose(model.fit(X, y, sample_weight=weights).coef_, expected, atol=0.05)


@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
def test_dual_coefficients_are_those_of_the_rows_as_they_were_given(rng, kernel):
    X, weights = rng.standard_normal((40, 5))[np.arange(50) % 40], rng.integers(3, size=50)
    gram, y = rbf_kernel(X, gamma=0.1), np.sin(X[:, 0])
    given = gram if kernel == "precomputed" else X
    model = BoostedExpmKernelRegressor(kernel=kernel, gamma=0.1, flow_time=3)
    predictions = model.fit(given, y, sample_weight=weights).predict(given)
    assert_allclose(gram @ model.dual_coef_ + model.intercept_, predictions, atol=1e-9)
    assert not model.dual_coef_[weights == 0].any()
    rows = np.repeat(np.arange(50), weights)
    repeated = clone(model).set_params(kernel="rbf").fit(X[rows], y[rows])
    assert_allclose(predictions, repeated.predict(X), atol=1e-9)


def test_a_dual_warm_start_may_change_the_weights(rng):
    X, weights = rng.standard_normal((60, 5)), rng.integers(3, size=(2, 60))
    model = BoostedExpmKernelRegressor(
        kernel="rbf", batch_size=15, max_iter=2, early_stopping=False, warm_start=True
    )
    before = model.fit(X, X[:, 0], sample_weight=weights[0]).predict(X)
    model.set_params(max_iter=4).fit(X, X[:, 0], sample_weight=weights[1])
    assert_allclose(list(model.staged_predict(X))[1], before)


def test_a_splitter_does_not_see_rows_that_are_left_out(rng):
    X, y, weights = rng.standard_normal((60, 40)), rng.random(60), np.arange(60) >= 20
    model = BoostedExpmKernelRegressor(cv=KFold(3), random_state=0)
    expected = model.fit(X[weights], y[weights]).validation_scores_
    assert_allclose(model.fit(X, y, sample_weight=weights).validation_scores_, expected)


def test_a_nested_step_that_takes_weights_gets_them(rng):
    X, weights = rng.standard_normal((30, 2)), rng.random(30)
    model = BoostedExpmKernelRegressor(preprocess=StandardScaler())
    model.fit(X, X[:, 0], sample_weight=weights)
    assert_allclose(model.preprocess_.mean_, np.average(X, axis=0, weights=weights))


def test_metadata_routing_carries_the_weights(digits, rng):
    images, labels, weights = digits[0][:100], digits[1][:100], rng.random(100)
    model = ConvKernelRegressor(effort=0.02, random_state=0)
    expected = clone(model).fit(images[50:], labels[50:], weights[50:]).predict(images[:50])
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), model.set_fit_request(sample_weight=True))
        actual = cross_val_predict(
            pipeline, images, labels, cv=2, params={"sample_weight": weights}
        )
    assert_array_equal(actual[:50], expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1, 1, 1], "Negative"), ([0] * 4, "zero"), ([1, 1], "shape"), ([1, np.nan, 1, 1], "NaN")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        BoostedExpmKernelRegressor().fit(np.eye(4), np.arange(4), sample_weight=weights)


@pytest.mark.parametrize("features", [None, FunctionTransformer(np.log)])
def test_a_dual_model_reads_nothing_in_place_of_rows_that_were_left_out(rng, features):
    X = np.float32(rng.standard_normal((200, 4)) @ rng.standard_normal((4, 1600)) / 2 + 1000)
    model = BoostedExpmKernelRegressor(features=features, kernel="rbf", random_state=0)
    assert (
        model.fit(X, X[:, 0] - 1000, sample_weight=np.arange(200) % 2).score(X, X[:, 0] - 1000)
        > 0.98
    )


def test_class_weights_do_not_reach_the_steps(rng):
    X = rng.standard_normal((30, 2))
    model = BoostedExpmKernelClassifier(preprocess=StandardScaler(), class_weight="balanced")
    assert_allclose(model.fit(X, X[:, 0] > 0.8).preprocess_.mean_, X.mean(axis=0))


def test_many_copies_of_one_image_do_not_lower_the_confidence_in_the_others(digits):
    images = np.concatenate([digits[0][:200], np.zeros((200, 8, 8, 3), np.uint8)])
    model = BoostedExpmKernelClassifier(kernel="rbf", random_state=0)
    model.fit(images, np.append(digits[1][:200], [0] * 200))
    assert model.predict_proba(digits[0][200:]).max(axis=1).mean() > 0.9


@pytest.mark.parametrize("cv", [GroupKFold(3), [(np.arange(90), np.arange(90, 99))]])
def test_a_fit_that_chooses_nothing_does_not_need_its_splits(rng, cv):
    X = rng.standard_normal((20, 40))[np.arange(30) % 20]
    assert BoostedExpmKernelRegressor(flow_time=1, cv=cv).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9
