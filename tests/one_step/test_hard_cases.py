"""Data on which the defaults must not give a wrong result in silence."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import r2_score, recall_score

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
)
from sklearn_convkernel._pixels.axes import Axes
from sklearn_convkernel.one_step._recipes import Choice, ImageRecipe
from sklearn_convkernel.solvers._batch_flow import BatchFlow
from sklearn_convkernel.training._set import TrainingSet

QUICK = {"effort": 0.15, "random_state": 0}


def spots(rng, heights, side=16, width=1.2):
    """An image for each list of heights, with Gaussian spots at random places."""
    down, across = np.mgrid[:side, :side]
    images = np.zeros((len(heights), side, side), np.float32)
    for image, own in zip(images, heights, strict=True):
        for height in np.atleast_1d(own):
            row, column = rng.uniform(3, side - 4, 2)
            image += height * np.exp(-((down - row) ** 2 + (across - column) ** 2) / 2 / width**2)
    return images


def grains(rng, n_images):
    """Classes that differ in the direction of a coarse grain, and in the strength of a fine one."""
    labels, noise = np.arange(n_images) % 2, rng.standard_normal((2, n_images, 16, 16))
    coarse = (gaussian_filter(noise[0], (0, *sigmas)) for sigmas in ((2.5, 0.8), (0.8, 2.5)))
    fine = (3 + labels[:, None, None]) * noise[1]
    return 120 + 150 * np.where(labels[:, None, None], *coarse) + fine, labels


@pytest.mark.parametrize(
    "drift",
    [
        lambda X, rng: gaussian_filter(X, (0, 0.6, 0.6)),
        lambda X, rng: X + 0.15 * X.std() * rng.standard_normal(X.shape),
    ],
    ids=["blur", "noise"],
)
def test_a_drifting_camera_costs_little(rng, drift):
    X, y = grains(rng, 400)
    model = ConvKernelClassifier(invariance=None, whiten=True, **QUICK)
    drifted = drift(X[160:], rng)
    robust, plain = (
        model.set_params(nuisances=at)
        .fit(X[:160], y[:160])
        .predict_proba(drifted)[np.arange(240), y[160:]]
        for at in ("auto", None)
    )
    assert robust.mean() > max(0.95, plain.mean())


@pytest.mark.parametrize("kind", ["focus", "noise", "exposure", "geometry"])
def test_a_nuisance_that_is_the_label_is_not_penalised(rng, kind):
    X, y = gaussian_filter(rng.standard_normal((400, 16, 16)), (0, 1, 1)), rng.random(400)
    X, levels = 100 + 100 * X, y[:, None, None]
    X = {
        "focus": np.array(
            [gaussian_filter(image, 0.3 + 0.5 * at) for image, at in zip(X, y, strict=True)]
        ),
        "noise": X + 5 * levels * rng.standard_normal(X.shape),
        "exposure": X * (0.7 + 0.3 * levels),
        "geometry": 100
        + np.concatenate([spots(rng, [100], width=1.5 + at / 2) for at in y])
        + X / 50,
    }[kind]
    model = ConvKernelRegressor(invariance=None, windows="mean", whiten=True, **QUICK)
    plain = clone(model).set_params(nuisances=None).fit(X[:200], y[:200]).score(X[200:], y[200:])
    assert model.fit(X[:200], y[:200]).score(X[200:], y[200:]) > plain - 0.02 > 0.6
    assert kind not in model.nuisances_


def flux(rng, name):
    if name == "sparse hits":
        X = rng.lognormal(2, 1, (600, 16, 16)) * (
            rng.random((600, 16, 16)) < rng.uniform(0.01, 0.07, (600, 1, 1))
        )
        return X, X.sum(axis=(1, 2))
    if name == "small spots":
        X = spots(rng, [rng.lognormal(5, 1, rng.integers(1, 8)) for _ in range(600)], width=0.4)
    else:
        X = spots(rng, 10 ** rng.uniform(1, 3.3, 600) * (rng.random(600) < 0.3))
    return X + rng.normal(100, 3, X.shape), X.sum(axis=(1, 2))


@pytest.mark.parametrize("name", ["small spots", "a star in some", "sparse hits"])
def test_flux_is_signal_while_hot_pixels_and_fill_values_are_not(rng, name):
    X, y = flux(rng, name)
    X[::40, 0, 3], X[5::40, 1, 1] = 1e6, -9999
    model = ConvKernelRegressor(invariance=None, windows="mean", **QUICK).fit(X[:400], y[:400])
    predictions = model.predict(X[400:])
    assert model.outliers_ == "keep"
    assert r2_score(y[400:], predictions) > 0.96
    assert r2_score(predictions, model.to_torch()(torch.tensor(X[400:])).numpy()) > 0.9999


def test_a_rare_bright_source_raises_no_alarm(rng):
    y = np.int64(np.arange(600) % 30 == 0)
    X = spots(rng, y * rng.uniform(200, 2000, 600), 24, 2) + rng.normal(100, 3, (600, 24, 24))
    model = ConvKernelClassifier(invariance=None, **QUICK).fit(X[:300], y[:300])
    assert (
        model.score(X[300:], y[300:])
        == model.score(X[y > 0], y[y > 0])
        == model.score(X[:1], [1])
        == 1
    )
    with pytest.warns(UserWarning, match="another unit"):
        model.predict(100 * X[:1])


def test_two_rare_classes_that_mirror_each_other_are_not_given_up(rng):
    templates = gaussian_filter(rng.standard_normal((8, 12, 12)), 1, axes=(1, 2))
    y = np.where(rng.random(900) < 0.08, rng.integers(7, 9, 900), rng.integers(7, size=900))
    X = 3 * templates[y.clip(max=7)] + 1.5 * rng.standard_normal((900, 12, 12))
    is_mirrored = np.where(y >= 7, y == 8, rng.random(900) < 0.5)
    X[is_mirrored] = X[is_mirrored, :, ::-1]
    model = ConvKernelClassifier(nuisances=None, **QUICK).fit(X[:500], y[:500])
    assert model.pilot_scores_[1]["score"] > model.pilot_scores_[0]["score"] - 0.03
    assert model.invariance_ is None
    assert model.score(X[500:][y[500:] >= 7], y[500:][y[500:] >= 7]) > 0.75


def test_the_pilot_draws_whole_small_classes_and_all_of_a_rare_one():
    def sizes(y):
        data = TrainingSet(y, y, np.ones(len(y)), None, 5, True)
        return np.bincount(y[data.sample_rows(768, 0)])

    assert set(sizes(np.repeat(np.arange(400), 3))) == {0, 3}
    assert sizes(np.repeat([0, 1, 2], [5000, 5000, 20])).tolist() == pytest.approx(
        [374, 374, 20], abs=6
    )


def test_views_are_not_taken_on_the_word_of_one_class():
    digits = load_digits()
    rows = np.append(np.arange(10), np.flatnonzero(digits.target == 0)[1:10])
    model = ConvKernelClassifier(random_state=0).fit(digits.images[rows], digits.target[rows])
    assert model.invariance_ is None
    assert model.score(digits.images[100:], digits.target[100:]) > 0.6


def test_a_small_mark_in_large_images_keeps_the_maximum(rng):
    X, y = rng.standard_normal((60, 128, 128)).astype(np.float32), np.arange(60) % 2
    for image, (row, column) in zip(X[1::2], rng.integers(8, 116, (30, 2)), strict=True):
        image[row : row + 5, column : column + 5] += 4
    model = ConvKernelClassifier(effort=0.1, invariance=None, nuisances=None, random_state=0)
    assert model.fit(X[:30], y[:30]).score(X[30:], y[30:]) == 1
    recipe = ImageRecipe(0.3, Axes((512, 512), None), {}, True)
    assert recipe.features(Choice(None, ("max",), True, "compress"), True).n_components >= 16 * 8


@pytest.mark.parametrize("size", [2, 64])
def test_the_pilot_takes_a_stride_unless_that_would_miss_a_small_mark(rng, size):
    X, y = rng.standard_normal((100, 112, 112)).astype(np.float32), np.arange(100) % 2
    for image, (row, column) in zip(X[1::2], rng.integers(4, 44, (50, 2)), strict=True):
        image[row : row + size, column : column + size] += 6
    settings = {"invariance": None, "windows": ("mean", "max"), "whiten": False, "nuisances": None}
    model = ConvKernelClassifier(effort=0.2, random_state=0, **settings).fit(X[:60], y[:60])
    assert model.stride_ == ("stride" in model.estimator_.features_.layout_) == (size > 2)
    assert model.score(X[60:], y[60:]) > 0.9
    scores = model.to_torch()(torch.from_numpy(X[:2])).detach()
    np.testing.assert_allclose(scores, model.decision_function(X[:2]), atol=1e-4)
    assert model.explain(X[1:2])[0, :108, :108].sum() > 0


@pytest.mark.parametrize("n_common", [1, 3])
def test_a_rare_class_that_can_be_told_apart_is_found(rng, n_common):
    y = np.where(rng.random(1200) < 0.03, n_common, rng.integers(n_common, size=1200))
    X = rng.uniform(0, 255, (n_common + 1, 16, 16, 3))[y % n_common] + rng.normal(
        0, 1, (1200, 16, 16, 3)
    )
    for row, (top, left) in zip(
        np.flatnonzero(y == n_common), rng.integers(1, 13, (99, 2)), strict=False
    ):
        X[row, top : top + 2, left : left + 2] += 25
    model = ConvKernelClassifier(effort=0.3, invariance=None, whiten=False, random_state=0)
    predictions = model.fit(X[:500], y[:500]).predict(X[500:])
    assert recall_score(y[500:], predictions, average=None).min() > 0.9
    assert (model.predict_proba(X[500:]).argmax(axis=1) == predictions).all()
    assert np.allclose(
        model.to_torch()(torch.tensor(X[:9])), model.decision_function(X[:9]), atol=1e-3
    )


@pytest.mark.parametrize("n_classes", [2, 10])
def test_classes_whose_scores_are_right_get_no_offset(rng, n_classes):
    y = np.arange(500) % n_classes
    X = rng.standard_normal((500, 10)) + 2 * np.eye(10)[y]
    assert not BoostedExpmKernelClassifier(random_state=0).fit(X, y).class_offsets_.any()


def test_probabilities_from_one_image_of_each_class_come_with_a_warning(digits):
    model = ConvKernelClassifier(**QUICK).fit(digits[0][:10], digits[1][:10])
    with pytest.warns(UserWarning, match="not calibrated.*two samples of each class") as caught:
        model.predict_proba(digits[0][10:20])
    assert caught[0].filename == __file__


def test_the_interval_covers_a_count_beyond_those_of_training(rng):
    def make(counts):
        return spots(rng, [np.full(n, 100) for n in counts], 24) + rng.normal(
            0, 3, (len(counts), 24, 24)
        )

    counts = rng.integers(1, 6, 200)
    model = ConvKernelRegressor(invariance=None, **QUICK).fit(make(counts), counts)
    mean, std = model.predict(make([9] * 30), return_std=True)
    assert np.mean(abs(mean - 9) < 1.645 * std) > 0.8
    assert model.predict(make([3] * 30), return_std=True)[1].mean() < std.mean() / 3


def test_the_intervals_follow_the_error(rng):
    X = rng.uniform(0, 1, (5000, 3))
    y = 10 * X[:, 0] + (0.05 + X[:, 0] ** 2) * rng.standard_normal(5000)
    mean, std = BoostedExpmKernelRegressor().fit(X[:1000], y[:1000]).predict(X[1000:], True)
    is_covered = (abs(mean - y[1000:]) < 1.645 * std)[mean.argsort()]
    assert all(0.85 < quarter.mean() < 0.96 for quarter in np.split(is_covered, 4))


def test_the_long_rounds_that_clean_targets_ask_for_need_no_eigendecompositions(rng, monkeypatch):
    causes = rng.standard_normal((500, 30)) * np.logspace(0, -2, 30)
    X = causes @ rng.standard_normal((30, 1100)) / 1100**0.5
    y = (causes / causes.std(axis=0)).sum(axis=1) + 0.1 * rng.standard_normal(500)
    model = BoostedExpmKernelRegressor(flow_time=500, batch_size=200, max_iter=6, random_state=0)
    expected = model.fit(X[:400], y[:400]).predict(X[400:])
    monkeypatch.delattr(BatchFlow, "solve_by_spectrum")
    actual = model.fit(np.float32(X[:400]), y[:400]).predict(np.float32(X[400:]))
    assert np.abs(actual - expected).max() < 1e-3 * y.std()
    assert model.set_params(flow_time="auto").fit(np.float32(X), y).score(X, y) > 0.999


def test_a_stride_that_is_asked_for_is_taken_on_small_images_too(digits):
    model = ConvKernelClassifier(stride=True, **QUICK).fit(digits[0][:200], digits[1][:200])
    assert "stride" in model.estimator_.features_.layout_
    assert model.score(digits[0][200:], digits[1][200:]) > 0.7
