import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneGroupOut, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ZCATransformer,
)
from sklearn_convkernel.training._splits import holdout_splits


@pytest.fixture
def scenes(rng):
    """Twenty tiles of each scene, whose target can be memorised but not predicted."""
    groups = np.repeat(np.arange(10), 20)
    rows = rng.standard_normal((10, 300))[groups] + 0.5 * rng.standard_normal((200, 300))
    return rows, rng.standard_normal(10)[groups], groups


@pytest.mark.parametrize("cv", [5, 0.3, GroupKFold(3), LeaveOneGroupOut()])
@pytest.mark.parametrize("batch_size", [60, 2560])
def test_groups_keep_related_samples_from_flattering_the_score(scenes, cv, batch_size):
    rows, targets, groups = scenes
    model = BoostedExpmKernelRegressor(batch_size=batch_size, random_state=0)
    assert model.fit(rows, targets).validation_scores_.max() > 0.9
    assert model.set_params(cv=cv).fit(rows, targets, groups=groups).validation_scores_.max() < 0.5


def test_groups_are_routed_through_a_search_and_a_pipeline(scenes):
    rows, targets, groups = scenes
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(ZCATransformer(), BoostedExpmKernelRegressor(cv=GroupKFold(2)))
        search = GridSearchCV(pipeline, {"zcatransformer__regularization": [1]}, cv=GroupKFold(2))
        search.fit(rows, targets, groups=groups)
    assert search.best_estimator_[-1].validation_scores_.max() < 0.5


def test_the_score_is_blind_to_held_out_rows_but_the_final_model_learns_them(rng):
    rows = rng.standard_normal((100, 200))
    targets = rows[:, :50].sum(axis=1)
    model = BoostedExpmKernelRegressor(cv=[(np.arange(80), np.arange(80, 100))]).fit(rows, targets)
    blind = BoostedExpmKernelRegressor(flow_time=model.flow_time_).fit(rows[:80], targets[:80])
    errors = np.sum((blind.predict(rows[80:]) - targets[80:]) ** 2)
    expected = 1 - errors / np.sum((targets[80:] - targets[:80].mean()) ** 2)
    assert model.validation_scores_ == pytest.approx([expected])
    assert model.score(rows[80:], targets[80:]) > expected + 0.2


def test_folds_are_stratified_and_keep_lone_members_for_training():
    labels = np.array([0] * 20 + [1] * 5 + [2])
    splits = holdout_splits(5, labels[:, None], labels, None, stratify=True, seed=0)
    for train, held_out in splits:
        assert_array_equal(np.bincount(labels[held_out], minlength=3), [4, 1, 0])
        assert_array_equal(np.sort(np.concatenate([train, held_out])), np.arange(26))
    assert len(np.unique([held_out for _, held_out in splits])) == 25


def test_a_fraction_holds_out_that_share_of_each_class():
    labels = np.repeat([0, 1], [80, 20])
    [(_, held_out)] = holdout_splits(0.25, labels[:, None], labels, None, stratify=True, seed=0)
    assert_array_equal(np.bincount(labels[held_out]), [20, 5])


def test_a_splitter_that_is_no_partition_works(rng):
    rows = rng.standard_normal((200, 5))
    model = BoostedExpmKernelRegressor(cv=TimeSeriesSplit(), batch_size=50, random_state=0)
    assert model.fit(rows, rows[:, 0]).score(rows, rows[:, 0]) > 0.999


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (5, np.zeros(200), "one group"),
        (5, np.arange(7), "groups must have shape"),
        (GroupKFold(), None, "groups"),
        ([(np.arange(200), np.arange(0))], None, "both training and held-out"),
    ],
)
def test_impossible_holdouts_are_refused(scenes, cv, groups, message):
    with pytest.raises(ValueError, match=message):
        BoostedExpmKernelRegressor(cv=cv).fit(*scenes[:2], groups=groups)


@pytest.mark.parametrize("batch_size", [100, 2560])
def test_a_group_per_class_does_not_stop_the_learning(digits, batch_size):
    images, labels = digits
    model = BoostedExpmKernelClassifier(batch_size=batch_size, max_iter=10, random_state=0)
    assert model.fit(images, labels, groups=labels).score(images, labels) > 0.95
    assert len(model.validation_scores_) == 0


@pytest.mark.parametrize("unit", [1e-170, 1e160])
def test_the_flow_time_does_not_depend_on_the_unit_of_the_targets(rng, unit):
    X = rng.standard_normal((60, 20))
    y = X[:, 0] + rng.standard_normal(60)
    model = BoostedExpmKernelRegressor(random_state=0)
    assert model.fit(X, y).flow_time_ == model.fit(X, unit * y).flow_time_
