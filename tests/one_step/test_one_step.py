import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import ConvKernelClassifier, ConvKernelRegressor
from sklearn_convkernel.one_step import _base
from sklearn_convkernel.solvers._leave_out import LeaveOut
from sklearn_convkernel.solvers._problem import Problem


def quick(cls=ConvKernelClassifier, **settings):
    return cls(**{"effort": 0.25, "random_state": 0} | settings)


def turn(image, view):
    return np.rot90(image[:, ::-1] if view // 4 else image, view % 4)


def shapes(rng, n_images, n_classes=4, noise=1.0):
    templates = gaussian_filter(rng.standard_normal((n_classes, 12, 12)), 1, axes=(1, 2))
    labels = np.arange(n_images) % n_classes
    return 3 * templates[labels] + noise * rng.standard_normal((n_images, 12, 12)), labels


def test_the_pilot_takes_all_views_for_classes_in_any_rotation(rng):
    images, labels = shapes(rng, 240)
    turned = np.array(list(map(turn, images, rng.integers(8, size=240))))
    model = quick().fit(turned[:120], labels[:120])
    assert model.invariance_ == "dihedral"
    assert model.score(turned[120:], labels[120:]) > 0.9


def test_the_pilot_takes_flips_where_only_those_keep_the_class(rng):
    images, _ = shapes(rng, 80, n_classes=1, noise=2)
    labels = np.arange(80) % 2
    views = 2 * labels + 4 * rng.integers(2, size=80)
    assert quick().fit(np.array(list(map(turn, images, views))), labels).invariance_ == "flip"


@pytest.mark.parametrize("has_exact_pairs", [False, True])
def test_the_pilot_takes_no_views_for_classes_that_mirror_each_other(rng, has_exact_pairs):
    images, _ = shapes(rng, 120, n_classes=1)
    images[1::2] = images[::2][..., ::-1] if has_exact_pairs else images[1::2, :, ::-1]
    labels = np.arange(120) % 2
    model = quick().fit(images[:60], labels[:60])
    assert model.invariance_ is None
    assert model.score(images[60:], labels[60:]) == 1


def test_the_pilot_takes_quadrants_where_the_place_is_the_class(rng):
    images, labels = rng.standard_normal((80, 24, 24)), np.arange(80) % 2
    for image, label in zip(images, labels, strict=True):
        image[9 + 4 * label : 11 + 4 * label, 11:13] += 3
    assert "quadrants" in quick().fit(images, labels).windows_


@pytest.mark.parametrize(("invariance", "views"), [("flip", [4]), ("dihedral", range(8))])
@pytest.mark.parametrize("side", [12, 11])
def test_predictions_are_invariant_whitening_included(rng, invariance, views, side):
    images, labels = shapes(rng, 40)
    images = images[:, :side, :side]
    model = quick(invariance=invariance, whiten=True, windows=("quadrants", "max"))
    expected = model.fit(images, labels).decision_function(images[:5])
    for view in views:
        turned = [turn(image, view) for image in images[:5]]
        assert_allclose(model.decision_function(turned), expected, atol=1e-5)


def test_fixed_choices_are_kept_and_skip_the_pilot(digits):
    model = quick(invariance="flip", windows="max", whiten=False, kernel="rbf").fit(*digits)
    assert (model.invariance_, model.windows_, model.whiten_) == ("flip", ("max",), False)
    assert model.pilot_scores_ == []
    assert model.estimator_.preprocess_ is None
    assert model.estimator_.features_.windows_ == ("max",)
    assert model.estimator_.kernel_ == model.kernel_ == "rbf"


def test_the_choices_give_the_same_model_when_they_are_fixed(digits):
    model = quick().fit(*digits)
    chosen = {name: getattr(model, f"{name}_") for name in ("invariance", "windows", "whiten")}
    [own] = [row["score"] for row in model.pilot_scores_ if row.items() > chosen.items()]
    assert own >= max(row["score"] for row in model.pilot_scores_) - 0.01
    assert_array_equal(quick(**chosen).fit(*digits).estimator_.coef_, model.estimator_.coef_)


def test_effort_scales_the_networks_and_views_share_them(digits):
    def count(effort, invariance):
        model = quick(effort=effort, invariance=invariance, windows="mean", whiten=False)
        return model.fit(digits[0][:20], digits[1][:20]).estimator_.features_.n_networks_

    assert count(0.5, "flip") == 2 * count(0.25, "flip") > 2 * count(0.25, "dihedral")


def test_many_images_get_the_rbf_kernel(digits, monkeypatch):
    monkeypatch.setattr(_base, "_FEWEST_IMAGES_FOR_RBF", 200)
    assert quick().fit(digits[0][:199], digits[1][:199]).kernel_ == "linear"
    assert quick().fit(*digits).kernel_ == "rbf"


@pytest.mark.parametrize("relation", ["copies", "groups"])
def test_related_images_do_not_flatter_the_pilot(rng, relation):
    scenes = np.repeat(np.arange(40), 3) if relation == "copies" else np.repeat(np.arange(10), 12)
    images = rng.standard_normal((40, 8, 8))[scenes] + 0.05 * rng.standard_normal((120, 8, 8))
    model = quick(ConvKernelRegressor)
    model.fit(
        images, rng.standard_normal(40)[scenes], groups=scenes if relation == "groups" else None
    )
    assert max(candidate["score"] for candidate in model.pilot_scores_) < 0.4


def test_leaving_sets_out_equals_refitting_without_them(rng):
    rows, targets = rng.standard_normal((12, 5)), rng.standard_normal((12, 2))
    weights, sets = rng.uniform(0.5, 2, 12), np.array([0, 1, 2, 0, 3, 3, 4, 0, 5, 6, 6, 7])
    problem = Problem(torch.tensor(targets), torch.tensor(weights), True, False)
    actual = LeaveOut(problem, sets).predict(torch.tensor(rows @ rows.T), 0.3)
    gram = rows @ rows.T / np.mean(rows**2) / 5 + 1
    mean = np.average(targets, axis=0, weights=weights)
    for row, kept in enumerate(sets != sets[:, None]):
        ridges = np.diag(0.3 * weights.mean() / weights[kept])
        alpha = np.linalg.solve(gram[kept][:, kept] + ridges, targets[kept] - mean)
        assert_allclose(actual[row], mean + gram[row, kept] @ alpha)


@pytest.mark.parametrize("per_class", [1, 2])
def test_very_few_images_are_enough(rng, per_class):
    images, labels = shapes(rng, 100, noise=0.3)
    model = quick().fit(images[: 4 * per_class], labels[: 4 * per_class])
    assert model.score(images[20:], labels[20:]) > 0.95


def test_signals_with_channels_in_any_unit_and_several_targets(rng):
    frequencies = rng.uniform(0.3, 1.5, (200, 1, 2))
    signals = np.sin(np.arange(64)[:, None] * frequencies + rng.uniform(0, 7, (200, 1, 2)))
    signals *= [1e-3, 1e3]
    model = quick(ConvKernelRegressor).fit(signals[:150], frequencies[:150, 0])
    assert model.invariance_ is None
    assert model.score(signals[150:], frequencies[150:, 0]) > 0.95


def test_memory_maps_and_flat_rows_give_the_same_model(digits, tmp_path):
    images, labels = digits[0][:100], digits[1][:100]
    np.save(tmp_path / "images.npy", images)
    expected = quick().fit(images, labels).decision_function(images)
    mapped, rows = np.load(tmp_path / "images.npy", mmap_mode="r"), images.reshape(100, -1)
    for X, shape in ((mapped, None), (rows, (8, 8, 3))):
        assert_array_equal(quick(image_shape=shape).fit(X, labels).decision_function(X), expected)


def test_groups_are_routed_through_a_search_and_a_pipeline(digits, monkeypatch):
    sizes, pilot = [], _base.Pilot
    monkeypatch.setattr(_base, "Pilot", lambda *a: sizes.append(len(a[1].groups)) or pilot(*a))
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(np.sqrt), quick(effort=0.05))
        search = GridSearchCV(pipeline, {"convkernelclassifier__whiten": [True]}, cv=GroupKFold(2))
        search.fit(digits[0] / 255, digits[1], groups=np.arange(300) // 30)
    assert sizes == [150, 150, 300]
    assert search.best_score_ > 0.85


def test_a_default_model_of_64_pixel_images_is_small_and_holds_none_of_them(rng):
    images = rng.integers(256, size=(20, 64, 64, 3), dtype=np.uint8)
    largest = ConvKernelClassifier(
        invariance=None, windows=("mean", "quadrants", "max"), whiten=True
    )
    model = clone(largest).fit(images, np.arange(20) % 10)
    assert len(pickle.dumps(model)) < 3e6
    assert not hasattr(model.estimator_, "X_fit_")


def test_a_global_data_frame_setting_has_no_effect(digits):
    expected = quick().fit(*digits).decision_function(digits[0])
    with config_context(transform_output="pandas"):
        assert_array_equal(quick().fit(*digits).decision_function(digits[0]), expected)
