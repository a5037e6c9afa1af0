import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, classification_report, r2_score
from sklearn.model_selection import KFold, ShuffleSplit, cross_val_predict

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
)
from sklearn_convkernel.plot import HeldOutDisplay
from tests.models import tiny_network
from tests.saved.test_saved import FORMATS, load

QUICK = {"effort": 0.05, "invariance": None, "whiten": False, "random_state": 0}


@pytest.mark.parametrize("time", ["auto", 1e-5])
def test_the_predictions_are_those_of_cross_validation(digits, time):
    X, y, cv = digits[0], np.column_stack([digits[1], digits[1] % 2]), KFold(3)
    model = BoostedExpmKernelRegressor(cv=cv, flow_time=time).fit(X, y)
    expected = cross_val_predict(clone(model).set_params(flow_time=model.flow_time_), X, y, cv=cv)
    assert_allclose(model.held_out_predictions_, expected, atol=1e-4)
    assert model.held_out_score_ == pytest.approx(r2_score(y, expected), abs=1e-4)


@pytest.mark.parametrize("pretrained", [False, True])
def test_they_follow_the_rows_as_given_through_copies_and_weights(digits, rng, pretrained):
    rows = rng.permutation([*range(150), *range(30)])
    X, y = digits[0][rows], np.array([*"abcdefghij"])[digits[1][rows]]
    model = ConvKernelClassifier(pretrained=tiny_network() if pretrained else None, **QUICK)
    model.fit(X, y, weights := rng.integers(1, 4, len(y)))
    predictions, probabilities = model.held_out_predictions_, model.held_out_proba_
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predictions)
    assert model.held_out_score_ == pytest.approx(
        accuracy_score(y, predictions, sample_weight=weights)
    )
    assert model.held_out_score_ > 0.85
    assert_array_equal(*probabilities[rows == 7])


@pytest.mark.parametrize("relation", ["none", "copies", "groups"])
def test_random_labels_score_at_chance(rng, relation):
    X, y, groups = rng.standard_normal((240, 8, 8)), rng.integers(2, size=240), None
    if relation != "none":
        noise = 1e-3 if relation == "copies" else 0.7
        X, y = X[:80].repeat(3, axis=0) + noise * X[::-1], y[:80].repeat(3)
        groups = np.arange(240) // 3 if relation == "groups" else None
    assert 0.3 < ConvKernelClassifier(**QUICK).fit(X, y, groups=groups).held_out_score_ < 0.66


def test_the_only_image_of_a_class_counts_as_the_error_that_it_would_be(digits):
    rows = [*np.flatnonzero(digits[1] < 2)[:30], 2, 3]
    model = ConvKernelClassifier(**QUICK).fit(digits[0][rows], y := digits[1][rows])
    assert_array_equal(model.held_out_predictions_ == y, np.arange(32) < 30)
    assert (model.held_out_score_, model.n_held_out_) == (30 / 32, 30)


@pytest.mark.parametrize("names", [np.arange(10), np.array([*"abcdefghij"])], ids=["int", "str"])
@pytest.mark.parametrize(
    "settings",
    [{"batch_size": 100, "max_iter": 2, "cv": 0.3}, {"cv": ShuffleSplit(3, random_state=0)}, {}],
)
def test_rows_that_were_not_held_out_are_plain_to_see(digits, names, settings):
    y, weights = names[digits[1]], np.arange(300) > 0
    model = BoostedExpmKernelClassifier(random_state=0, **settings)
    model.fit(digits[0], y, sample_weight=weights)
    mask, predictions = model.held_out_mask_, model.held_out_predictions_
    assert not mask[0]
    assert (mask.sum() == 299) == (not settings)
    assert_array_equal(np.isnan(model.held_out_proba_).all(axis=1), ~mask)
    assert accuracy_score(y[mask], predictions[mask]) == pytest.approx(model.held_out_score_)
    with pytest.raises((ValueError, TypeError, RuntimeWarning)):
        classification_report(y, predictions)


def test_with_nothing_held_out_nothing_is_claimed(digits):
    model = ConvKernelClassifier(**QUICK).fit(digits[0][:10], digits[1][:10])
    assert np.isnan([model.held_out_score_, *model.held_out_predictions_]).all()
    with pytest.raises(ValueError, match="needs held-out samples"):
        model.novelty(digits[0])


def test_a_model_of_an_earlier_release_says_that_it_needs_a_fit():
    saved = load(FORMATS[0] / "classifier-primal.pickle")
    with pytest.raises(NotFittedError, match="earlier release"):
        saved["model"].held_out_proba_  # noqa: B018
    with pytest.raises(NotFittedError, match="earlier release"):
        saved["model"].novelty(saved["X"])


@pytest.mark.parametrize("kind", ["classes", "labels", "numbers"])
def test_the_display_shows_a_wrong_label_first_and_names_as_text(digits, kind):
    X, y = digits[0][digits[1] < 2], digits[1][digits[1] < 2].copy()
    y[9] = 1 - y[9]
    y = {"classes": np.array(["$\\no$", "b"])[y], "labels": np.c_[1 - y, y], "numbers": 1.0 * y}[
        kind
    ]
    cls = BoostedExpmKernelRegressor if kind == "numbers" else BoostedExpmKernelClassifier
    model = cls(random_state=0).fit(X, y)
    display = HeldOutDisplay.from_estimator(model, list(X), y, 1 if kind == "labels" else None)
    display.figure_.canvas.draw()
    pyplot.close(display.figure_)
    assert display.doubtful[0] == 9
    assert_array_equal(display.images[0], X[9].transpose(2, 0, 1))
    with pytest.raises(ValueError, match=f"the {len(X)} images of fit"):
        HeldOutDisplay.from_estimator(model, X[:5], y[:5])


@pytest.mark.parametrize("relation", ["copies", "groups"])
def test_a_warm_start_holds_out_no_relative_of_what_it_has_learned(rng, relation):
    scenes, labels = rng.standard_normal((80, 16, 16)), rng.integers(2, size=80)
    groups = np.r_[:60, np.tile(np.arange(80), 3)]
    noise = rng.normal(0, 1e-3 if relation == "copies" else 0.7, (300, 16, 16))
    X, y = scenes[groups] + noise, labels[groups]
    model = BoostedExpmKernelClassifier(warm_start=True, flow_time=1.0, max_iter=3, random_state=0)
    model.fit(X[:60], y[:60]).fit(X, y, groups=groups if relation == "groups" else None)
    assert_array_equal(model.held_out_mask_, groups >= 60)
    assert model.held_out_score_ < 0.75


def test_a_target_may_be_zero_on_every_held_out_row(rng):
    X = rng.standard_normal((40, 5))
    y = np.column_stack([X[:, 0], 1e5 * (np.arange(40) == 0)])
    model = BoostedExpmKernelRegressor(cv=[(np.arange(30), np.arange(30, 40))]).fit(X, y)
    assert model.held_out_score_ == pytest.approx(
        r2_score(y[30:], model.held_out_predictions_[30:])
    )
