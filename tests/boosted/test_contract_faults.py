"""What scikit-learn's own tools, and targets in any unit, ask of the estimators."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
)
from tests.models import small_features


@pytest.mark.parametrize(
    "model",
    [
        BoostedExpmKernelClassifier(),
        BoostedExpmKernelClassifier(class_weight="balanced", batch_size=40, kernel="rbf"),
        ConvKernelClassifier(effort=0.05),
    ],
    ids=["plain", "balanced", "one step"],
)
def test_a_class_without_weight_keeps_its_column(model):
    X, y = load_iris(return_X_y=True)
    members = [("ours", model), ("other", LogisticRegression(max_iter=999))]
    vote = VotingClassifier(members, voting="soft").fit(X, y, sample_weight=y != 1)
    assert_array_equal(vote.estimators_[0].classes_, [0, 1, 2])
    assert_array_equal(vote.predict(X)[y != 1], y[y != 1])
    assert vote.estimators_[0].predict_proba(X)[:, 1].max() < 0.05


@pytest.mark.parametrize("cls", [BoostedExpmKernelClassifier, BoostedExpmKernelRegressor])
@pytest.mark.parametrize("third", [np.linspace(0, 1, 150), np.arange(150) // 5])
def test_a_third_argument_is_neither_taken_for_groups_nor_for_weights(cls, third):
    with pytest.raises(TypeError, match=r"sample_weight=\.\.\..*groups=\.\.\."):
        cls().fit(*load_iris(return_X_y=True), third)


@pytest.mark.parametrize("n_bytes", [10**5, 3 * 10**6, 2 * 10**7])
def test_a_one_step_fit_that_lacks_memory_names_its_own_parameters(rng, free_memory, n_bytes):
    free_memory(n_bytes)
    model = ConvKernelClassifier(effort=0.1, invariance=None, windows="mean", whiten=True)
    with pytest.raises(MemoryError, match=r"free on device 'cpu'\. Lower effort, .* images\.$"):
        model.set_params(device="cpu").fit(rng.random((700, 8, 8)), np.arange(700) % 2)


@pytest.mark.xdist_group("gradients")
@pytest.mark.parametrize("unit", [1e42, 1e-50])
@pytest.mark.parametrize(
    "model",
    [
        ConvKernelRegressor(effort=0.05, invariance=None, windows="mean"),
        BoostedExpmKernelRegressor(features=small_features(), batch_size=100, max_iter=9),
        BoostedExpmKernelRegressor(features=small_features(), solver="dual"),
        BoostedExpmKernelRegressor(solver="primal", batch_size=100, max_iter=9),
        BoostedExpmKernelRegressor(kernel="rbf", batch_size=100, max_iter=9),
    ],
    ids=["one step", "rounds", "dual", "primal", "rbf"],
)
def test_targets_beyond_float32_give_the_right_values(digits, model, unit):
    def results(unit):
        model.set_params(random_state=0).fit(images, unit * images.sum(axis=(1, 2, 3)))
        exported = model.to_torch()(torch.tensor(images[:9])).numpy()
        return *model.predict(images[:9], return_std=True), exported, model.explain(images[:2])

    images = digits[0][:200]
    for actual, expected in zip(results(unit), results(1.0), strict=True):
        assert_allclose(actual / unit, expected, atol=0.01 * abs(expected).max())
