import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
)
from tests.models import small_features

uncalibrated = pytest.mark.filterwarnings("ignore:No training sample could be held out")
every_route = pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernel": "rbf"},
        {"flow_time": 0.01},
        {"batch_size": 200},
        {"batch_size": 200, "early_stopping": False, "max_iter": 8},
    ],
    ids=lambda settings: " ".join(settings),
)


def overlapping(rng, priors, gap=2.0, n_rows=4600):
    """Gaussian classes, and their true probabilities."""
    y = rng.choice(len(priors), n_rows, p=priors)
    X = rng.standard_normal((n_rows, 6)) + gap * np.eye(6)[y]
    return X, y, softmax(gap * X[:, : len(priors)] + np.log(priors), axis=1)


@every_route
@pytest.mark.parametrize("priors", [[0.5, 0.5], [0.25] * 4, [0.9, 0.1], [0.6, 0.36, 0.04]], ids=str)
def test_probabilities_are_nearly_the_true_ones_and_agree_with_predict(rng, settings, priors):
    X, y, truth = overlapping(rng, priors)
    model = BoostedExpmKernelClassifier(random_state=0, **settings).fit(X[:600], y[:600])
    probabilities = model.predict_proba(X[600:])
    assert log_loss(y[600:], probabilities) < log_loss(y[600:], truth[600:]) + 0.07
    assert abs(probabilities.max(axis=1).mean() - model.score(X[600:], y[600:])) < 0.04
    assert_array_equal(probabilities.argmax(axis=1), model.predict(X[600:]))
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(np.exp(model.predict_log_proba(X[600:])), probabilities)


def test_without_a_signal_the_probabilities_are_the_priors(rng):
    X, y, _ = overlapping(rng, [0.7, 0.25, 0.05], gap=0)
    model = BoostedExpmKernelClassifier(random_state=0).fit(X[:1000], y[:1000])
    assert_allclose(model.predict_proba(X).mean(axis=0), [0.7, 0.25, 0.05], atol=0.03)


def test_class_weights_give_the_probabilities_of_the_weighted_classes(rng):
    X, y, truth = overlapping(rng, [0.9, 0.1], gap=1.0)
    model = BoostedExpmKernelClassifier(class_weight="balanced", random_state=0).fit(X, y)
    balanced = truth / [0.9, 0.1]
    ours, logistic = (
        np.abs(each.predict_proba(X) - balanced / balanced.sum(axis=1)[:, None]).mean()
        for each in (model, LogisticRegression(class_weight="balanced").fit(X, y))
    )
    assert ours < logistic + 0.01


@pytest.mark.parametrize("per_class", [pytest.param(1, marks=uncalibrated), 2, 30])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_separable_data_is_confident_and_never_certain(rng, per_class, n_classes):
    y = np.arange(per_class * n_classes) % n_classes
    X = np.eye(n_classes)[y] + 0.01 * rng.standard_normal((len(y), n_classes))
    model = BoostedExpmKernelClassifier(random_state=0).fit(X, y)
    own = model.predict_proba(X)[np.arange(len(y)), y]
    assert np.all((own > (0.95 if per_class == 30 else 0.6)) & (own < 0.9999))
    assert np.isfinite(model.predict_log_proba(1e6 * X)).all()


def test_rounding_does_not_move_the_most_probable_class(rng):
    X, y = np.float32(rng.standard_normal((60, 4))), np.arange(60) % 3
    model = BoostedExpmKernelClassifier(flow_time=1e-9, fit_intercept=False).fit(X, y)
    assert model.predict_proba(X).dtype == np.float32
    assert_array_equal(model.predict_proba(X).argmax(axis=1), model.predict(X))


def test_data_that_cannot_be_split_still_gets_probabilities(rng):
    X, y, _ = overlapping(rng, [0.5, 0.5], n_rows=100)
    model = BoostedExpmKernelClassifier(flow_time=1).fit(X, y, groups=np.zeros(100))
    with pytest.warns(UserWarning, match="not calibrated"):
        assert log_loss(y, model.predict_proba(X)) < 0.4


def test_a_resumed_fit_has_the_same_calibration(rng, tmp_path):
    X, y, _ = overlapping(rng, [0.5, 0.5], n_rows=300)
    model = BoostedExpmKernelClassifier(batch_size=100, checkpoint_dir=tmp_path)
    assert_array_equal(model.fit(X, y).calibration_, model.fit(X, y).calibration_)


def test_searches_and_soft_votes_take_them(digits):
    model = ConvKernelClassifier(effort=0.03, whiten=True, invariance=None, random_state=0)
    assert cross_val_score(model, *digits, cv=2, scoring="roc_auc_ovr").min() > 0.95
    X, y = digits[0].reshape(300, -1) / 255, digits[1]
    members = [("ours", BoostedExpmKernelClassifier()), ("other", LogisticRegression())]
    assert VotingClassifier(members, voting="soft").fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("form", [np.int64, np.bool_, lambda y: csr_array(np.int64(y))])
def test_multi_label_targets_are_read_as_by_ridge(rng, form, class_weight):
    X = rng.standard_normal((200, 5))
    y = X[:, :3] + 0.5 * rng.standard_normal((200, 3)) > [0, 0.5, 1]
    model = BoostedExpmKernelClassifier(flow_time=1e6, class_weight=class_weight).fit(X, form(y))
    ridge = RidgeClassifier(1e-9, class_weight=class_weight).fit(X, np.int64(y))
    assert_allclose(model.decision_function(X), ridge.decision_function(X), atol=1e-6)
    assert_array_equal(model.predict(X), ridge.predict(X))
    assert_array_equal(model.classes_, ridge.classes_)
    assert_array_equal(model.predict_proba(X) > 0.5, model.predict(X))


def test_multi_label_images_in_one_step(digits):
    y = np.column_stack([digits[1] % 2, digits[1] > 6, np.zeros(300)])
    model = ConvKernelClassifier(effort=0.05, random_state=0).fit(digits[0][:200], y[:200])
    assert model.score(digits[0][200:], y[200:]) > 0.8
    with pytest.raises(ValueError, match="only 0 and 1"):
        model.fit(digits[0], y + 1)


@every_route
def test_intervals_cover_their_share_of_each_target(rng, settings):
    X = rng.standard_normal((3600, 6))
    y = X[:, :2] + [0.5, 2] * rng.standard_normal((3600, 2))
    model = BoostedExpmKernelRegressor(random_state=0, **settings).fit(X[:600], y[:600])
    mean, std = model.predict(X[600:], return_std=True)
    assert_allclose(mean, model.predict(X[600:]))
    assert_allclose(np.mean(abs(mean - y[600:]) < 1.645 * std, axis=0), 0.9, atol=0.04)


@pytest.mark.parametrize(
    "model",
    [
        ConvKernelRegressor(effort=0.1, random_state=0),
        BoostedExpmKernelRegressor(features=small_features(), kernel="rbf", random_state=0),
    ],
    ids=["one step", "rbf"],
)
@pytest.mark.filterwarnings("ignore:.*far outside")
def test_error_bars_widen_for_images_unlike_the_training_ones(digits, rng, model):
    images, labels = digits
    model.fit(images[:200], labels[:200])
    shuffled = rng.permuted(images[200:, ..., :1].reshape(100, -1), axis=1).reshape(100, 8, 8, 1)
    usual, unlike = (
        model.predict(X, return_std=True)[1]
        for X in (images[200:], np.uint8(shuffled // 15 * [15, 9, 4]))
    )
    assert usual.shape == (100,)
    assert np.median(unlike) > 1.15 * np.median(usual)


@pytest.mark.parametrize("batch_size", [100, 2560])
@pytest.mark.parametrize("again", ["more rows", "shuffled", "weighted", "more rounds"])
def test_a_warm_start_is_not_calibrated_on_rows_that_it_has_learned(rng, again, batch_size):
    X = rng.standard_normal((2000, 300))
    y = X[:, :20].sum(axis=1) + 2 * rng.standard_normal(2000)
    model = BoostedExpmKernelRegressor(batch_size=batch_size, warm_start=True, random_state=0)
    model.set_params(max_iter=1 if again == "more rounds" else 20).fit(X[:300], y[:300])
    rows = (
        rng.permutation(300)
        if again == "shuffled"
        else np.arange(300 + 20 * (again == "more rows"))
    )
    weights = 1 + rng.random(300) if again == "weighted" else None
    model.set_params(max_iter=50).fit(X[rows], y[rows], sample_weight=weights)
    mean, std = model.predict(X[400:], return_std=True)
    assert 0.86 < np.mean(abs(mean - y[400:]) < 1.645 * std) < 0.97
