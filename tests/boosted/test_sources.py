"""What a user's own source of features may do, and what it may not learn."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter
from sklearn.base import BaseEstimator
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_selection import SelectFdr, SelectKBest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_convkernel import BoostedExpmKernelClassifier, BoostedExpmKernelRegressor
from tests.simulated_cuda import simulated_cuda


class Trained:
    """Its features are the outputs of a model that has memorised the labels."""

    def fit(self, X, y):
        self.weights = np.linalg.lstsq(X, np.column_stack([y, 1 - y]))[0]

    def iter_blocks(self, X):
        yield X @ self.weights


class TrainedKernel(BaseEstimator):
    def fit(self, X, y):
        self.weights_ = np.linalg.lstsq(X, y - y.mean())[0]
        return self

    def __call__(self, left, right):
        return np.outer(left @ self.weights_, right @ self.weights_)


@pytest.mark.parametrize(
    "route",
    [{}, {"flow_time": 1}, {"batch_size": 80}, {"batch_size": 80, "early_stopping": False}],
    ids=lambda settings: " ".join(settings),
)
@pytest.mark.parametrize(
    "step",
    [
        {"features": Trained()},
        {"preprocess": make_pipeline(StandardScaler(), SelectKBest(k=40))},
        {"kernel": TrainedKernel()},
    ],
    ids=lambda settings: "".join(settings),
)
def test_a_step_never_sees_the_labels_of_held_out_rows(rng, step, route):
    X, y = rng.standard_normal((400, 600)), rng.integers(2, size=400)
    model = BoostedExpmKernelClassifier(max_iter=5, random_state=0, **step, **route)
    model.fit(X[:200], y[:200])
    assert max(model.validation_scores_, default=0) < 0.1
    assert model.predict_proba(X[200:]).max(axis=1).mean() < 0.62


class Neighbours:
    """Beside a column of a far larger scale, it gives each training row its own label."""

    def fit(self, X, y):
        self.model = KNeighborsClassifier(3, weights="distance").fit(X, y)

    def iter_blocks(self, X):
        yield np.column_stack([self.model.predict_proba(X), 1e5 * X[:, 0]])


@pytest.mark.parametrize("seed", range(4))
def test_nor_those_of_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.random((200, 5)), np.int64(rng.permutation(200) < 8)
    assert (
        BoostedExpmKernelClassifier(features=Neighbours()).fit(X, y).validation_scores_.max() < 0.3
    )


def test_a_step_may_fail_on_shuffled_labels_or_on_a_split(rng):
    X = rng.standard_normal((60, 80))
    y = np.int64(X[:, 0] > 0)
    assert BoostedExpmKernelClassifier(features=SelectFdr()).fit(X, y).score(X, y) > 0.9
    with pytest.warns(UserWarning, match="cannot be fitted on the 48 samples"):
        BoostedExpmKernelRegressor(features=PLSRegression(50)).fit(X, X[:, :9])


def test_a_warm_start_does_not_show_them_either(rng):
    X, y = rng.standard_normal((200, 600)), rng.integers(2, size=200)
    model = BoostedExpmKernelClassifier(features=Trained(), batch_size=80, warm_start=True)
    model.set_params(max_iter=1, random_state=0).fit(X, y).set_params(max_iter=6).fit(X, y)
    assert model.validation_scores_.max() < 0.1


def test_such_a_step_still_learns_from_all_the_rows(rng):
    X = rng.standard_normal((600, 20))
    y = np.int64(X[:, 0] + X[:, 1] > 0)
    model = BoostedExpmKernelClassifier(features=Trained()).fit(X[:200], y[:200])
    assert_allclose(model.features_.weights[:, 0], np.linalg.lstsq(X[:200], y[:200])[0])
    assert model.score(X[200:], y[200:]) > 0.85


class Squares:
    """Has every optional member."""

    n_fits = 0

    def fit(self, X, y):
        Squares.n_fits += 1

    def iter_blocks(self, X, device):
        assert X.dtype == (np.uint8 if hasattr(self, "reads_in_parts") else np.float32)
        yield self.to_torch()(torch.tensor(np.asarray(X)).to(device).float())

    def to_torch(self):
        return MeanSquare()

    def for_shape(self, shape):
        return self


class MeanSquare(torch.nn.Module):
    def forward(self, images):
        return (images / 100).square().flatten(1).mean(dim=1, keepdim=True)


class Declared(Squares):
    learns_from_labels, reads_in_parts = False, True


@pytest.mark.parametrize(("source", "n_fits"), [(Squares(), 2), (Declared(), 1)])
def test_a_source_that_ignores_the_labels_is_not_fitted_for_each_split(digits, source, n_fits):
    Squares.n_fits = 0
    BoostedExpmKernelRegressor(features=source).fit(*digits)
    assert Squares.n_fits == n_fits


def test_a_users_blocks_stay_on_the_card(digits):
    class Wide:
        learns_from_labels = False

        def fit(self, X, y):
            pass

        def iter_blocks(self, X, device):
            yield torch.tensor(X).to(device).flatten(1).repeat(1, 20)

    with simulated_cuda() as card:
        BoostedExpmKernelRegressor(features=Wide(), flow_time=1e-6).fit(*digits)
    # Beside each image's sketch.
    assert card.n_values_to_host - 300 * 256 < digits[0].size


def test_a_users_source_is_exported_explained_and_takes_crops(digits, monkeypatch):
    monkeypatch.setattr("sklearn_convkernel.boosted._heat_maps._STEPS", [0.25, 0.75])
    images = digits[0]
    y = np.square(images / 100).mean(axis=(1, 2, 3))
    model = BoostedExpmKernelRegressor(features=Squares()).fit(images, y)
    assert_allclose(model.to_torch()(torch.tensor(images)), y, atol=1e-4)
    # Those steps integrate a square's gradient exactly.
    blurred = gaussian_filter(1.0 * images[:2], 2, axes=(1, 2))
    gains = y[:2] - np.square(blurred / 100).mean(axis=(1, 2, 3))
    assert_allclose(model.explain(images[:2]).sum(axis=(1, 2)), gains, atol=1e-4)
    model.set_params(augment=lambda image: image[:, 1:], max_iter=3)
    assert model.fit(images, y).n_iter_ >= 1
