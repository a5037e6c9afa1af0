import pickle

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import (
    ConvKernelClassifier,
    ConvKernelRegressor,
    MyrtleRandomFeatures,
    VolumeFeatures,
    ZCATransformer,
)
from sklearn_convkernel.plot import HeatMapDisplay, HeldOutDisplay
from tests.models import small_features, tiny_network

QUICK = {"effort": 0.2, "invariance": None, "whiten": False, "random_state": 0}


def stacks(rng, kinds, depths, shape=(16, 16, 16)):
    """Noise, with a ball or a rod at each depth."""
    volumes = rng.normal(100, 5, (len(kinds), *shape)).astype(np.float32)
    for volume, kind, depth in zip(
        volumes, kinds, np.broadcast_to(depths, len(kinds)), strict=True
    ):
        z, y, x = (np.indices(shape).T - [depth, *rng.integers(5, 11, 2)]).T
        volume += 40 * (z**2 + y**2 + (x / 2.5**kind) ** 2 < (5, 2.5)[kind])
    return volumes


def test_the_features_are_pooled_projections(rng):
    X = rng.standard_normal((9, 4, 6, 2, 1))
    step = VolumeFeatures(FunctionTransformer(), n_slabs=2, data_format="channels_last").fit(X)
    scaled, columns = (X[..., 0] - step.channels_["mean"]) / step.channels_["scale"], []
    for axis in (1, 2, 3):
        whole, *slabs = (
            np.hstack([project(part, axis).reshape(9, -1) for project in (np.mean, np.max, np.min)])
            for part in (scaled, *np.split(scaled, 2, axis))
        )
        columns += whole, np.mean(slabs, axis=0), np.max(slabs, axis=0)
    assert_allclose(step.transform(X) * step.scale_ + step.mean_, np.hstack(columns), atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 8, 8), (2, 9, 7, 2), (7, 8, 8, 3), (1, 5, 8, 8)], ids=str)
def test_any_shape_and_missing_voxels_give_the_modules_features(rng, shape):
    X = rng.standard_normal((12, *shape)).astype(np.float32)
    X[0, 0, 1] = np.nan
    step = VolumeFeatures(small_features(), preprocess=ZCATransformer(), keep_depth=True).fit(X)
    features = pickle.loads(pickle.dumps(step)).transform(X)
    assert_allclose(step.to_torch()(torch.tensor(X)), features, atol=1e-4)
    assert_allclose(step.transform(X[3:4]), features[3:4], atol=1e-5)
    assert len(step._kinds_of_columns()) == features.shape[1]
    with pytest.raises(ValueError, match="fitted on samples of shape"):
        step.transform(
            X.swapaxes(1, 3) if len(shape) == 3 else X.swapaxes(2, 3)[..., ::-1, :, :][:, :, 1:]
        )


@pytest.mark.parametrize("invariance", ["flip", "dihedral"])
def test_an_invariance_is_that_of_each_slice(rng, invariance):
    X = rng.standard_normal((12, 5, 9, 9))
    step = VolumeFeatures(small_features(invariance=invariance), preprocess=ZCATransformer()).fit(X)
    turned = X[..., ::-1] if invariance == "flip" else np.rot90(X, axes=(2, 3))
    assert_allclose(step.transform(turned), step.transform(X), atol=1e-4)
    assert np.abs(step.transform(X[:, ::-1]) - step.transform(X)).max() > 1e-2


@pytest.mark.xdist_group("gradients")
def test_objects_may_lie_deeper_in_new_stacks_and_are_found_there(rng):
    X, y = stacks(rng, y := np.arange(80) % 2, 4), y
    model = ConvKernelClassifier(spatial_dims=3, **QUICK).fit(X, y)
    assert not model.keep_depth_
    deeper = stacks(rng, y, 10)
    assert model.score(deeper, y) >= 0.98
    assert_allclose(
        model.to_torch()(torch.tensor(deeper[:3])), model.decision_function(deeper[:3]), atol=1e-3
    )
    maps = model.explain(deeper[:6])
    assert maps.shape == (6, 16, 16, 16)
    assert np.abs(np.abs(maps).sum(axis=(2, 3)).argmax(axis=1) - 10).max() <= 1
    assert model.novelty(rng.uniform(80, 140, (4, 16, 16, 16))).min() > 0.99
    assert HeldOutDisplay.from_estimator(model, X, y).images.shape == (8, 1, 16, 16)
    assert HeatMapDisplay.from_estimator(model, deeper[:2]).maps.shape == (2, 16, 16)
    pyplot.close("all")


def test_depth_may_be_the_label_or_the_target(rng):
    depths = rng.choice([4, 7, 10], 160)
    X = stacks(rng, rng.integers(2, size=160), depths)[..., None]
    for cls in (ConvKernelClassifier, ConvKernelRegressor):
        model = cls(**QUICK).fit(X[:100], depths[:100])
        assert model.score(X[100:], depths[100:]) > 0.95


def test_a_pretrained_network_and_a_nuisance_of_ones_own_see_volumes(rng):
    X, y, seen = stacks(rng, y := np.arange(40) % 2, 2, (5, 16, 16))[..., None], y, set()
    nuisances = [lambda volume: seen.add(volume.shape) or volume.roll(1, 1)]
    model = ConvKernelClassifier(pretrained=tiny_network(), nuisances=nuisances, **QUICK).fit(X, y)
    assert seen == {(1, 5, 16, 16)}
    assert model.member_weights_.keys() == {"random", "pretrained"}
    assert model.held_out_score_ > 0.9


def test_where_the_rules_disagree_the_error_names_both_readings():
    with pytest.raises(ValueError, match=r"16x16x5 voxels of 3 channels.*3x16x16 voxels of 5"):
        ConvKernelClassifier().fit(np.zeros((4, 3, 16, 16, 5)), [0, 1, 0, 1])
    with pytest.raises(ValueError, match="Volumes must have shape"):
        ConvKernelClassifier(spatial_dims=3).fit(np.zeros((4, 16, 16)), [0, 1, 0, 1])
    with pytest.raises(ValueError, match="volumes need VolumeFeatures"):
        MyrtleRandomFeatures().fit(np.zeros((4, 3, 16, 16, 1)))


@pytest.mark.parametrize("shape", [(4, 20, 24, 2), (2, 16, 16, 8)], ids=str)
def test_one_rule_does_not_make_the_longer_end_the_channels(shape):
    with pytest.raises(ValueError, match="is ambiguous"):
        VolumeFeatures().fit(np.zeros((4, *shape)))


def test_every_slice_counts_alike_in_the_whole_volumes_mean():
    one_bright_slice = np.eye(10)[:, :, None, None] * np.ones((2, 2))
    features = VolumeFeatures(FunctionTransformer()).fit_transform(one_bright_slice)
    assert_allclose(features[:, 0], features[0, 0], atol=1e-5)


def test_the_inner_steps_keep_following_the_models_device(rng):
    X, y = rng.standard_normal((12, 4, 8, 8, 1)), np.arange(12) % 2
    model = ConvKernelClassifier(device="cpu", nuisances=None, **QUICK).fit(X, y)
    assert {step.device for steps in model.estimator_.features_.steps_ for step in steps} == {
        "auto"
    }
