import numpy as np
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit

from sklearn_convkernel import BoostedExpmKernelClassifier, BoostedExpmKernelRegressor
from sklearn_convkernel.training._set import TrainingSet
from tests.models import small_features


@pytest.fixture
def splits(monkeypatch):
    """The hold-outs that the latest fit has used."""
    used, leak_free_splits = [], TrainingSet.leak_free_splits

    def recorded(self):
        used[:] = leak_free_splits(self)
        return used

    monkeypatch.setattr(TrainingSet, "leak_free_splits", recorded)
    return used


def share_leaked(splits, originals):
    assert splits
    return max(np.isin(originals[held], originals[train]).mean() for train, held in splits)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("batch_size", [100, 2560])
def test_copies_do_not_switch_the_regularisation_off(rng, noise, batch_size):
    X = rng.standard_normal((1150, 200))
    y = X[:, :50].sum(axis=1) + 7 * rng.standard_normal(1150)
    twice = np.concatenate([X[:150], X[:150] + noise * rng.standard_normal((150, 200))])
    model = BoostedExpmKernelRegressor(batch_size=batch_size, random_state=0)
    once = model.fit(X[:150], y[:150]).score(X[150:], y[150:])
    assert model.fit(twice, np.tile(y[:150], 2)).score(X[150:], y[150:]) > once - 0.03
    assert model.validation_scores_.max() < 0.4


@pytest.mark.parametrize("cv", [5, 0.3, KFold(4), TimeSeriesSplit(3)], ids=repr)
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_copies_stay_on_one_side_of_any_split(rng, splits, cv, has_groups):
    originals = rng.permutation(np.repeat(np.arange(60), rng.integers(1, 7, 60)))
    X = rng.standard_normal((60, 100))[originals] + 0.1 * rng.standard_normal((len(originals), 100))
    groups = np.arange(len(X)) // 5
    model = BoostedExpmKernelClassifier(cv=cv, random_state=0)
    model.fit(X, originals % 3, groups=groups if has_groups else None)
    assert share_leaked(splits, originals) == 0
    if has_groups and np.isscalar(cv):
        assert share_leaked(splits, groups) == 0


@pytest.mark.parametrize("solver", ["auto", "primal"])
def test_copies_are_found_in_data_too_large_to_compare_all_pairs(rng, splits, solver):
    originals = rng.permutation(3000) % 1500
    X = rng.standard_normal((1500, 60))[originals] + 0.05 * rng.standard_normal((3000, 60))
    model = BoostedExpmKernelClassifier(batch_size=200, max_iter=1, solver=solver, random_state=0)
    model.fit(X, originals % 2)
    assert share_leaked(splits, originals) < 0.01


def test_a_heavily_oversampled_class_stays_together(rng, splits):
    originals = np.concatenate([np.arange(150), 150 + np.arange(150) % 3])
    BoostedExpmKernelClassifier().fit(rng.standard_normal((153, 20))[originals], originals >= 150)
    assert share_leaked(splits, originals) == 0


def test_mirror_images_are_copies_to_features_that_cannot_tell_them_apart(digits, splits):
    images, labels = digits[0][:80], digits[1][:80]
    model = BoostedExpmKernelClassifier(features=small_features(invariance="flip"))
    model.fit(np.concatenate([images, images[:, :, ::-1]]), np.tile(labels, 2))
    assert share_leaked(splits, np.arange(160) % 80) == 0


def test_rows_that_repeat_by_nature_are_no_copies(rng):
    bits = rng.integers(2, size=(900, 6))
    model = BoostedExpmKernelClassifier(kernel="rbf", random_state=0)
    assert model.fit(bits, bits.sum(axis=1) % 2).score(bits, bits.sum(axis=1) % 2) == 1


def test_many_small_tight_classes_can_still_be_held_out(rng):
    labels = np.repeat(np.arange(40), 3)
    X = rng.standard_normal((40, 100))[labels] + 0.1 * rng.standard_normal((120, 100))
    assert BoostedExpmKernelClassifier().fit(X, labels).validation_scores_.max() > 0.9
