import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
    MyrtleKernel,
    MyrtleRandomFeatures,
)
from sklearn_convkernel._pixels.channels_mixin import trusted_pixels
from sklearn_convkernel.design._feature_matrix import FeatureMatrix
from sklearn_convkernel.novelty._sketch import WIDTH, Sketch, signs
from tests.models import small_features, tiny_network

# Foreign images may also seem to be in another unit.
pytestmark = pytest.mark.filterwarnings("ignore:.*another unit")

QUICK = {"effort": 0.1, "invariance": None, "windows": "mean", "whiten": True, "random_state": 0}
GRAINS = np.array([(1, 1), (0.6, 3), (3, 0.6), (2.5, 2.5)])


def textures(rng, kinds):
    noise = [gaussian_filter(rng.standard_normal((24, 24)), GRAINS[kind]) for kind in kinds]
    return np.array([100 + 20 * image / image.std() for image in noise], np.float32)


@pytest.mark.parametrize("n_columns", [5, 2 * 2048 + 77])
def test_the_sketch_is_a_product_with_a_fixed_sparse_matrix(rng, n_columns):
    X, width = rng.standard_normal((9, n_columns)), min(WIDTH, n_columns)
    matrix = signs(n_columns)[:, None] * (np.arange(n_columns)[:, None] % width == np.arange(width))
    features = FeatureMatrix(X, None, n_columns, torch.device("cpu"), False)
    for each in (features, replace(features, origin=X[0])):
        assert_allclose(Sketch(each).of(np.array([1, 4, 8])), X[[1, 4, 8]] @ matrix, atol=1e-12)
    assert signs(n_columns)[:5].tolist() == [-1, 1, 1, -1, 1]


def test_the_distance_is_mahalanobis_from_the_nearest_class(rng):
    y = np.arange(90) % 3
    X = rng.standard_normal((90, 6)) @ rng.standard_normal((6, 6)) + 3 * y[:, None]
    new, centres = (
        4 * rng.standard_normal((20, 6)),
        np.array([X[y == at].mean(0) for at in range(3)]),
    )
    splits, ridge = list(KFold(3).split(X)), 0.07 * X.var(axis=0).mean() * np.eye(6)
    within = (
        [np.cov(X[rows][y[rows] == at].T, bias=True) for at in range(3)] for rows, _ in splits
    )
    precision = np.mean([np.linalg.inv(np.mean(each, axis=0) + ridge) for each in within], axis=0)
    squares = cdist(new, centres, "mahalanobis", VI=precision).min(axis=1) ** 2
    [(_, predictor)] = BoostedExpmKernelClassifier(cv=splits).fit(X, y)._members()
    mean, spread = predictor.region["usual"]
    distances = predictor.outputs_and_distances(new)[1]
    assert_allclose(mean + spread * distances, np.log1p(squares), atol=0.01)


@pytest.mark.parametrize(
    "model",
    [
        ConvKernelClassifier(**QUICK),
        ConvKernelRegressor(kernel="rbf", **QUICK),
        BoostedExpmKernelClassifier(
            features=small_features(), batch_size=100, max_iter=3, random_state=0
        ),
    ],
    ids=["classifier", "regressor", "rounds"],
)
def test_a_threshold_is_a_false_alarm_rate_and_foreign_images_pass_it(rng, model):
    model.fit(textures(rng, y := np.arange(300) % 3), y)
    novelty = model.novelty(usual := textures(rng, np.arange(600) % 3))
    assert 0.03 < np.mean(novelty > 0.9) < 0.14
    assert 0.35 < np.mean(novelty > 0.5) < 0.58
    assert np.mean(novelty > 0.99) < 0.025
    assert_allclose(model.novelty(usual[3:4]), novelty[3:4], atol=1e-3)
    foreign = np.float32([*rng.uniform(0, 255, (9, 24, 24)), np.full((24, 24), 100)])
    assert model.novelty(foreign).min() > 0.99
    model.predict(usual)
    with pytest.warns(UserWarning, match="Image 2 is far outside"), trusted_pixels():
        model.predict(np.concatenate([usual[:2], foreign[:1]]))


def test_a_new_kind_beside_one_common_class_is_known_to_be_new(rng):
    model = ConvKernelClassifier(**QUICK).fit(textures(rng, y := [0] * 150 + [1, 2] * 4), y)
    new = textures(rng, kinds := np.array([0, 3] * 60))
    assert roc_auc_score(kinds, model.novelty(new)) > 0.97


def test_drift_that_the_model_handles_raises_few_alarms(rng):
    X, y = textures(rng, [1, 3] * 200), np.arange(400) % 2
    noisy = X[200:] + np.float32(rng.normal(0, 2, X[200:].shape))
    model = ConvKernelClassifier(**QUICK).fit(X[:200], y[:200])
    assert model.score(noisy, y[200:]) > 0.98
    assert np.mean(model.novelty(noisy) > 0.99) < 0.1
    assert (
        np.mean(model.set_params(nuisances=None).fit(X[:200], y[:200]).novelty(noisy) > 0.99) > 0.4
    )


def test_a_stack_and_an_exact_kernel_have_novelty(digits, rng):
    noise = rng.integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    for model in (
        ConvKernelClassifier(pretrained=tiny_network(), **QUICK),
        BoostedExpmKernelRegressor(kernel=MyrtleKernel((1,))),
    ):
        model.fit(digits[0][:200:2], digits[1][:200:2])
        assert np.median(model.novelty(digits[0][1:200:2])) < 0.75
        assert model.novelty(noise).min() > 0.99


def test_it_takes_one_pass_of_the_features(digits, monkeypatch):
    model = BoostedExpmKernelClassifier(features=small_features()).fit(*digits)
    blocks, sizes = MyrtleRandomFeatures._generate_blocks, []
    monkeypatch.setattr(
        MyrtleRandomFeatures,
        "_generate_blocks",
        lambda self, images, *rest: sizes.append(len(images)) or blocks(self, images, *rest),
    )
    model.novelty(digits[0][:50])
    assert sizes == [50]


def test_the_largest_default_model_of_ten_classes_is_under_3_mb(digits):
    windows = "mean", "quadrants", "max"
    model = ConvKernelClassifier(invariance=None, windows=windows, whiten=True)
    assert len(pickle.dumps(model.fit(*digits))) < 2.9e6


@pytest.mark.parametrize("n_new", [120, 60])
def test_after_a_warm_start_the_images_of_both_fits_are_usual(rng, n_new):
    marks, y = 5 * rng.standard_normal((2, 8, 8)), np.arange(120) % 2
    cameras = [marks[y] + rng.normal(at, 4, (120, 8, 8)) for at in rng.normal(100, 15, (2, 8, 8))]
    model = BoostedExpmKernelClassifier(warm_start=True, max_iter=4, random_state=0)
    model.fit(cameras[0], y).fit(cameras[1][:n_new], y[:n_new])
    for images in cameras:
        model.predict(images)  # It would warn.
        assert np.median(model._members()[0][1].outputs_and_distances(images)[1]) < 1


def test_reads_that_take_turns_enter_the_sketch_once(rng):
    X = rng.standard_normal((6, 7000))
    matrix = FeatureMatrix(X, None, 7000, torch.device("cpu"), False)
    sketch, rows = Sketch(matrix), np.arange(6)
    blocks = [*zip(*(sketch.features.blocks(at) for at in (rows[:4], rows[2:])), strict=True)]
    assert len(blocks) > 2
    assert_allclose(sketch.of(rows), Sketch(matrix).of(rows))


def test_many_samples_are_sketched_in_parts(digits, monkeypatch):
    model = BoostedExpmKernelClassifier(random_state=0).fit(*digits)
    whole, counts, start = model.novelty(digits[0]), [], Sketch.__init__
    monkeypatch.setattr("sklearn_convkernel.boosted._predictor._SKETCHES_AT_ONCE", 128)
    monkeypatch.setattr(
        Sketch, "__init__", lambda self, at: counts.append(len(at)) or start(self, at)
    )
    assert_allclose(model.novelty(digits[0]), whole)
    assert counts == [128, 128, 44]


@pytest.mark.parametrize("batch_size", [2560, 100])
def test_a_step_that_learns_from_labels_raises_no_false_alarms(rng, batch_size):
    y = np.arange(450) % 3
    X = 0.3 * rng.standard_normal((3, 100))[y] + rng.standard_normal((450, 100))
    model = BoostedExpmKernelClassifier(
        preprocess=LinearDiscriminantAnalysis(), batch_size=batch_size, random_state=0
    )
    assert np.mean(model.fit(X[:150], y[:150]).novelty(X[150:]) > 0.9) < 0.2
