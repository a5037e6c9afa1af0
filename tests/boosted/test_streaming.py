import pickle
from typing import ClassVar

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    FeatureSource,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from sklearn_convkernel.design import _feature_matrix, _plan
from sklearn_convkernel.myrtle.features import _features
from tests.memory import needs_glibc, peak_growth


class CountedFeatures(MyrtleRandomFeatures):
    requests: ClassVar = []

    def transform(self, X):
        return np.hstack(list(self.iter_blocks(X)))

    def iter_blocks(self, X):
        self.requests.append(len(X))
        return super().iter_blocks(X)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, request):
    if "keep" in request.fixturenames:
        monkeypatch.setattr(_features, "_COLUMNS_PER_BLOCK", 256)
        monkeypatch.setattr(_feature_matrix, "_ROWS_PER_PASS", 50)


@pytest.mark.parametrize("kept", ["features", "gram", "nothing"])
@pytest.mark.parametrize("batch_size", [40, 2560])
@pytest.mark.parametrize(
    "settings", [{}, {"solver": "dual"}, {"kernel": "rbf"}, {"kernel": rbf_kernel}]
)
def test_streamed_equals_in_memory(digits, keep, kept, batch_size, settings):
    images, labels, new = digits[0][:100] / 255, digits[1][:100], digits[0][100:170] / 255
    features = MyrtleRandomFeatures(n_components=700, device="cpu", random_state=0)
    settings = settings | {"batch_size": batch_size, "max_iter": 3, "random_state": 0}
    piped = make_pipeline(ZCATransformer(), features, BoostedExpmKernelClassifier(**settings))
    expected = piped.fit(images, labels).decision_function(new)
    keep(kept)
    nested = BoostedExpmKernelClassifier(preprocess=ZCATransformer(), features=features, **settings)
    assert_allclose(nested.fit(images, labels).decision_function(new), expected, atol=1e-6)


@pytest.mark.parametrize(("kept", "n_passes"), [("features", 1), ("gram", 2)])
@pytest.mark.parametrize("solver", ["auto", "dual"])
def test_features_are_not_recomputed_in_every_round(digits, keep, kept, n_passes, solver):
    keep(kept)
    CountedFeatures.requests.clear()
    model = BoostedExpmKernelClassifier(
        features=CountedFeatures(n_components=700), batch_size=30, solver=solver, random_state=0
    ).fit(digits[0][:100], digits[1][:100])
    assert model.n_iter_ > 2
    assert sum(CountedFeatures.requests) == n_passes * 100 + _feature_matrix._PROBE_ROWS


@needs_glibc
def test_the_feature_matrix_never_exists(rng):
    images, targets = rng.random((200, 2, 2), np.float32), rng.random(200)
    model = BoostedExpmKernelRegressor(features=MyrtleRandomFeatures((16,), n_components=16))
    model.fit(images, targets).set_params(features__n_components=400_000)
    peak = peak_growth(lambda: model.fit(images, targets).predict(images))
    assert peak < 0.2 * 200 * 400_000 * 4


@pytest.mark.parametrize("kept", ["features", "nothing"])
def test_any_transformer_serves_as_features(rng, keep, kept):
    rows = rng.standard_normal((90, 3))
    sampler, settings = (
        RBFSampler(random_state=0),
        {"batch_size": 40, "max_iter": 10, "random_state": 0},
    )
    piped = make_pipeline(sampler, BoostedExpmKernelRegressor(**settings)).fit(rows, rows[:, 0])
    keep(kept)
    nested = BoostedExpmKernelRegressor(features=sampler, **settings).fit(rows, rows[:, 0])
    assert_allclose(nested.predict(rows), piped.predict(rows), atol=1e-7)


def test_nested_steps_are_cloned_and_seeded_by_their_owner(digits):
    features = MyrtleRandomFeatures(n_components=64)
    first, again, other = (
        BoostedExpmKernelClassifier(features=features, device="cpu", random_state=seed).fit(*digits)
        for seed in (0, 0, 1)
    )
    assert_array_equal(first.coef_, again.coef_)
    assert first.features_.seed_ != other.features_.seed_
    assert first.features_.device == "auto"
    assert vars(features) == vars(MyrtleRandomFeatures(n_components=64))


def test_nested_steps_ignore_a_global_data_frame_setting(digits):
    model = BoostedExpmKernelClassifier(preprocess=ZCATransformer(), random_state=0)
    expected = model.fit(*digits).predict(digits[0])
    with config_context(transform_output="pandas"):
        assert_array_equal(model.fit(*digits).predict(digits[0]), expected)


@pytest.mark.parametrize(
    "settings", [{"kernel": "rbf"}, {"kernel": rbf_kernel}, {"solver": "dual"}]
)
def test_training_features_are_not_computed_for_each_prediction(digits, settings):
    model = BoostedExpmKernelClassifier(features=CountedFeatures(n_components=200), **settings)
    size = len(pickle.dumps(model.fit(*digits)))
    expected = model.decision_function(digits[0][:5])
    assert len(pickle.dumps(model)) == size
    (loaded := pickle.loads(pickle.dumps(model))).predict(digits[0][:1])
    CountedFeatures.requests.clear()
    for each in (model, loaded):
        assert_allclose(each.decision_function(digits[0][:5]), expected, atol=1e-5)
    assert CountedFeatures.requests == [5, 5]
    fresh = model.fit(digits[0][:50], digits[1][:50]).decision_function(digits[0][:5])
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.decision_function(digits[0][:5]), fresh, atol=1e-5)


class Waves:
    """A source that is no estimator, and whose blocks are tensors."""

    def __init__(self, scale=1.0):
        self.scale = scale

    def fit(self, X, y):
        self.weights = self.scale * np.random.default_rng(0).standard_normal((3, X.shape[1], 20))

    def iter_blocks(self, X):
        return (torch.tensor(np.cos(X @ weights)) for weights in self.weights)


@pytest.mark.parametrize("kept", ["all", "nothing"])
@pytest.mark.parametrize("kernel", ["linear", "rbf", rbf_kernel])
def test_a_users_own_class_serves_as_a_source(rng, keep, kept, kernel):
    X, y, source = rng.standard_normal((90, 3)), rng.random(90), Waves()
    assert isinstance(source, FeatureSource)
    model = BoostedExpmKernelRegressor(
        kernel=kernel, batch_size=40, max_iter=3, flow_time=1, early_stopping=False, random_state=0
    )
    source.fit(X, y)
    table = np.hstack(list(source.iter_blocks(X)))
    expected = model.fit(table, y).predict(table)
    keep(kept)
    model.set_params(features=Waves())
    assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-7)
    model.set_params(warm_start=True, max_iter=4).fit(X, y)
    with pytest.raises(ValueError, match="change of features"):
        model.set_params(features=Waves(2.0)).fit(X, y)


class RootOfBlocks(MyrtleRandomFeatures):
    def iter_blocks(self, X):
        return (np.sqrt(abs(block)) for block in super().iter_blocks(X.copy()))


class RootOfTransform(MyrtleRandomFeatures):
    def transform(self, X):
        return np.sqrt(abs(super().transform(X.copy())))


@pytest.mark.parametrize("cls", [RootOfBlocks, RootOfTransform])
def test_a_subclass_of_the_features_gets_arrays_and_is_obeyed(digits, monkeypatch, cls):
    monkeypatch.setattr(_plan, "PART_BYTES", 0)
    model = BoostedExpmKernelRegressor(
        preprocess=ZCATransformer(), augment=lambda image: image, max_iter=1, random_state=0
    )
    root = FunctionTransformer(lambda X: np.sqrt(abs(X)))
    piped = make_pipeline(MyrtleRandomFeatures(n_components=64, random_state=0), root)
    expected = model.set_params(features=piped).fit(*digits).predict(digits[0])
    model.set_params(features=cls(n_components=64, random_state=0))
    assert_allclose(model.fit(*digits).predict(digits[0]), expected, atol=1e-3)


def test_calibrating_fixed_rounds_reads_one_batch_whatever_the_data(rng, keep):
    keep("nothing")
    CountedFeatures.requests.clear()
    model = BoostedExpmKernelClassifier(
        features=CountedFeatures(n_components=64),
        batch_size=100,
        coverage=0.01,
        flow_time=1,
        max_iter=1,
        early_stopping=False,
    )
    model.fit(rng.random((5000, 2, 2)), np.arange(5000) % 2)
    assert sum(CountedFeatures.requests) < 1100


class ReusedBuffer:
    def fit(self, X, y):
        self.buffer = np.empty((len(X), 4))

    def iter_blocks(self, X):
        for columns in np.split(X, 3, axis=1):
            yield np.tanh(columns, out=self.buffer[: len(X)])


@pytest.mark.parametrize("kernel", ["linear", "poly", np.inner])
@pytest.mark.parametrize("kept", ["all", "nothing"])
def test_a_source_may_write_each_block_over_the_last(rng, keep, kept, kernel):
    X = rng.standard_normal((200, 12))
    y = np.tanh(X) @ np.arange(12)
    model = BoostedExpmKernelRegressor(kernel=kernel, fit_intercept=False, random_state=0)
    expected = model.fit(np.tanh(X), y).predict(np.tanh(X))
    keep(kept)
    model.set_params(features=ReusedBuffer()).fit(X, y)
    assert_allclose(model.predict(X), expected, atol=1e-5)
