import pickle
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from torchvision.ops import Permute

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    ConvKernelClassifier,
    ConvKernelRegressor,
    PretrainedFeatures,
    ZCATransformer,
)
from sklearn_convkernel.one_step import _base
from sklearn_convkernel.one_step._stacking import stack
from sklearn_convkernel.pretrained._bands import mix_bands
from sklearn_convkernel.training import _set
from sklearn_convkernel.training._set import HeldOut, TrainingSet
from tests.common.test_global_state import global_state
from tests.models import tiny_network
from tests.references import relative_error
from tests.simulated_cuda import simulated_cuda

FIXED = {
    "nuisances": None,
    "invariance": None,
    "windows": "mean",
    "whiten": True,
    "random_state": 0,
}


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(40, 9, 10, 3), dtype=np.uint8)


def save_timm_network(folder, name="test_resnet"):
    timm.models._hub.save_for_hf(timm.create_model(name), folder, safe_serialization=True)
    return folder


def test_the_features_are_standardised_statistics_of_four_depths_and_the_output(images):
    network, step = tiny_network(), PretrainedFeatures(tiny_network())
    actual, channels = step.fit_transform(images), step.channels_
    pixels = (images.transpose(0, 3, 1, 2) - channels["mean"]) / channels["scale"]
    with torch.no_grad():
        maps = [network[: int(at) + 1](torch.tensor(pixels).float()).numpy() for at in step.layers_]
        parts = [part for at in maps for part in (at.mean((2, 3)), at.std((2, 3)))]
        parts.append(network(torch.tensor(pixels).float()).numpy())
    scaled = [(at - at.mean(0)) / np.sqrt(at.var(0) + np.median(at.var(0)) / 2) for at in parts]
    assert len(step.layers_) == 4
    assert relative_error(actual * np.sqrt(actual.shape[1]), np.hstack(scaled)) < 0.02
    assert 0.5 < actual.var(axis=0).sum() < 1


@pytest.mark.parametrize("n_bands", [1, 2, 3, 13])
def test_units_layouts_and_memory_maps_do_not_matter(rng, tmp_path, n_bands):
    X = rng.normal(size=(30, 8, 8, n_bands)) * np.linspace(1, 2, n_bands) + rng.normal(
        size=(30, 8, 8, 1)
    )
    step = PretrainedFeatures(tiny_network())
    expected = step.fit_transform(X)
    np.save(tmp_path / "X.npy", (X * np.logspace(-3, 4, n_bands) + 50).transpose(0, 3, 1, 2))
    assert_allclose(step.fit_transform(np.load(tmp_path / "X.npy", "r")), expected, atol=1e-4)


def test_missing_pixels_are_read_as_their_bands_mean(images):
    step, X = PretrainedFeatures(tiny_network()).fit(images), images[:3].astype(float)
    X[:, 2:5, 3] = np.nan
    filled = np.where(np.isnan(X), step.channels_["mean"].ravel(), X)
    assert_allclose(step.transform(X), step.transform(filled), atol=1e-5)


def test_grey_stays_grey_and_a_networks_own_bands_stay_as_they_are(rng):
    assert_allclose(mix_bands(rng.choice([-1, 1], (9, 1, 4, 4)), 3), np.ones((3, 1)))
    step = PretrainedFeatures(tiny_network(13)).fit(rng.random((9, 6, 6, 13)))
    assert_array_equal(step.mixing_, np.eye(13))


def test_a_class_in_one_band_of_many_is_seen(rng):
    X, y = rng.normal(size=(120, 8, 8, 9)), np.arange(120) % 2
    X[..., 6] += 0.6 * y[:, None, None]
    model = BoostedExpmKernelClassifier(features=PretrainedFeatures(tiny_network()))
    assert model.fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.9


def test_whitened_rows_may_be_read_in_parts(digits, monkeypatch):
    model = BoostedExpmKernelClassifier(
        preprocess=ZCATransformer(), features=PretrainedFeatures(tiny_network()), random_state=0
    )
    expected = model.fit(*digits).decision_function(digits[0])
    monkeypatch.setattr("sklearn_convkernel.design._design.defers_preprocessing", lambda *_: True)
    assert_allclose(model.fit(*digits).decision_function(digits[0]), expected, atol=1e-3)


def test_bfloat16_is_close_and_is_taken_only_where_it_is_faster(images, monkeypatch):
    exact = PretrainedFeatures(tiny_network(), precision="float32").fit_transform(images)
    monkeypatch.setattr("sklearn_convkernel.pretrained._features.has_fast_bfloat16", lambda _: True)
    step = PretrainedFeatures(tiny_network())
    assert_array_equal(step.fit_transform(images), exact)
    monkeypatch.setattr("sklearn_convkernel.pretrained._features._FEWEST_BFLOAT16_WEIGHTS", 1)
    assert 1e-4 < relative_error(step.fit_transform(images), exact) < 0.1
    assert relative_error(step.fit_transform(images.astype(float)), exact) < 1e-4


def test_the_users_module_and_the_global_state_are_left_alone(images, tmp_path):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    folder, before = save_timm_network(tmp_path), global_state()
    step = PretrainedFeatures(network).fit(images)
    PretrainedFeatures(folder).fit(images)
    assert global_state() == before
    assert network.training
    assert not network[1].running_mean.any()
    assert_allclose(step.transform(images[:1]), step.transform(images)[:1], atol=1e-5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_saved_model_names_its_network_and_refuses_other_weights(images, tmp_path, name):
    step = PretrainedFeatures(save_timm_network(tmp_path / "first", name), size=32).fit(images)
    saved, expected = pickle.dumps(step), step.transform(images)
    assert b"torch" not in saved
    assert_array_equal(pickle.loads(saved).transform(images), expected)
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="neither a folder nor a network"):
        pickle.loads(saved).transform(images)
    save_timm_network(tmp_path / "first", name)
    with pytest.raises(ValueError, match="not those that this PretrainedFeatures was fitted with"):
        pickle.loads(saved).transform(images)
    moved = pickle.loads(saved).set_params(network=str(tmp_path / "moved"))
    assert_array_equal(moved.transform(images), expected)


def test_maps_with_their_channels_last_are_pooled_over_their_positions(images):
    first = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3))
    last = torch.nn.Sequential(first[0], Permute([0, 2, 3, 1]))
    expected, actual = (
        PretrainedFeatures(at, size=8, layers=[]).fit_transform(images) for at in (first, last)
    )
    assert_allclose(actual, expected, atol=1e-5)


def test_timms_feature_extractors_serve_too(images):
    network = timm.create_model("test_vit", features_only=True)
    assert PretrainedFeatures(network).fit_transform(images[:4]).var(axis=0).sum() > 0.3


def test_errors_say_what_to_do(images, monkeypatch):
    def fit(network, **settings):
        return PretrainedFeatures(network, **settings).fit(images)

    with pytest.raises(ValueError, match="Name the pretrained network"):
        fit(None)
    with pytest.raises(ValueError, match="list_pretrained"):
        fit("resnet81")
    with pytest.raises(ValueError, match="named_modules"):
        fit(tiny_network(), layers=["head"])
    with pytest.raises(RuntimeError, match="size="):
        fit(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2)))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: open("no connection"))  # noqa: SIM115
    with pytest.raises(OSError, match="Without a connection, name a folder"):
        fit("resnet18")
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.delattr(_base, "Pilot")
    with pytest.raises(ModuleNotFoundError, match=r"\[pretrained\]"):
        ConvKernelClassifier(pretrained="resnet18").fit(images, np.arange(40) % 2)


def test_a_real_network_tells_digits_apart(digits):
    step = PretrainedFeatures("resnet18.a1_in1k", size=48)
    try:
        model = BoostedExpmKernelClassifier(features=step).fit(digits[0][:200], digits[1][:200])
    except OSError:
        pytest.skip("timm's hub is out of reach")
    assert model.features_.layers_ == ["layer1", "layer2", "layer3", "layer4"]
    assert model.score(digits[0][200:], digits[1][200:]) > 0.85


def test_a_card_gives_the_features_of_the_cpu(images):
    step = PretrainedFeatures(tiny_network(), size=12, device="cpu").fit(images)
    with simulated_cuda() as card:
        [block] = clone(step).set_params(device="cuda").fit(images).iter_blocks(images, "cuda")
        assert block.device.type == "cuda"
        assert_allclose(block.cpu(), step.transform(images), atol=1e-4)
    assert card.n_operations_on_card


def guest_weight(targets, own, guest, is_classification=False):
    rows, ones = np.arange(len(targets)), np.ones(len(targets))
    data = TrainingSet(targets, targets, ones, None, 5, is_classification, None, targets, ones)
    return stack(data, HeldOut(rows, own), HeldOut(rows[::-1], guest[::-1]))[0]


def test_the_weights_are_those_of_least_squares_for_each_target(rng):
    y = rng.standard_normal((4000, 3)) * [1, 1e30, 1]
    own, guest = (y * (1 + at * rng.standard_normal(y.shape)) for at in ([1, 1, 9], [2, 1, 0.1]))
    assert_allclose(guest_weight(y, own, guest), [0.2, 0.5, 1], atol=0.04)


def test_a_blind_member_is_not_kept_to_shrink_an_overconfident_one(rng):
    y = rng.choice([-1.0, 1.0], (300, 1))
    own, blind = y + 0.5 * rng.standard_normal(y.shape), 0.01 * rng.standard_normal(y.shape)
    assert guest_weight(y, own, blind, True) == 0
    assert guest_weight(y, blind, own, True) == 1


class Blind(torch.nn.Module):
    def forward(self, images):
        return torch.sin(1e4 * images.flatten(1)[:, 80:110])


def test_a_member_that_adds_nothing_is_dropped(digits):
    model = ConvKernelClassifier(effort=0.1, **FIXED)
    expected = model.fit(*digits).predict_proba(digits[0])
    assert model.member_weights_ == {"random": 1}
    model.set_params(pretrained=Blind()).fit(*digits)
    assert model.member_weights_ == {"random": 1, "pretrained": 0}
    assert model.pretrained_estimator_ is None
    assert_allclose(model.predict_proba(digits[0]), expected, atol=1e-4)


def test_our_own_member_can_be_dropped_too(digits):
    images, pixel = digits[0], digits[0][:, 3, 4, 0]
    model = ConvKernelRegressor(effort=0.02, pretrained=torch.nn.Flatten(), **FIXED)
    assert model.fit(images, pixel).estimator_ is None
    assert model.score(images, pixel) > 0.999
    assert abs(model.explain(images[:9])).mean(axis=0).argmax() == 3 * 8 + 4


@pytest.mark.xdist_group("gradients")
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("cls", [ConvKernelClassifier, ConvKernelRegressor])
def test_all_that_a_model_gives_is_the_weighted_sum_of_its_members(digits, cls, kernel):
    (images, labels), new = digits, digits[0][250:]
    is_classifier = cls is ConvKernelClassifier
    y = labels if is_classifier else np.column_stack([labels, labels % 2])
    model = cls(effort=0.04, kernel=kernel, pretrained=tiny_network(), **FIXED)
    model = pickle.loads(pickle.dumps(model.fit(images[:250], y[:250])))
    members = model.estimator_, model.pretrained_estimator_
    weighted = list(zip(model.member_weights_.values(), members, strict=True))
    method = "decision_function" if is_classifier else "predict"
    scores = getattr(model, method)(new)
    assert_allclose(scores, sum(w * getattr(at, method)(new) for w, at in weighted), atol=1e-4)
    assert_allclose(model.to_torch()(torch.tensor(new)), scores, atol=1e-3)
    maps = sum(np.ravel(w)[-1] * at.explain(new[:3], 1) for w, at in weighted)
    assert relative_error(model.explain(new[:3], 1), maps) < 1e-4
    if is_classifier:
        confidence = model.predict_proba(new).max(axis=1).mean()
        assert confidence == pytest.approx(model.score(new, y[250:]), abs=0.08)
    else:
        assert 0.75 < np.mean(abs(scores - y[250:]) < 1.645 * model.predict(new, True)[1]) < 1


def test_a_stack_is_exported_for_any_number_of_images(digits):
    step = PretrainedFeatures(tiny_network(), size=12)
    model = ConvKernelClassifier(effort=0.04, pretrained=step, **FIXED).fit(*digits)
    assert all(model.member_weights_.values())
    X, shapes = torch.tensor(digits[0][:9]), ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(model.to_torch(), (X[:2],), dynamic_shapes=shapes)
    assert_allclose(program.module()(X), model.decision_function(X), atol=1e-3)


def test_the_rows_are_merged_once_and_the_members_share_their_copies(digits, monkeypatch):
    merged, searched = Mock(wraps=_base.merged), Mock(wraps=_set.sets_of_copies)
    monkeypatch.setattr(_base, "merged", merged)
    monkeypatch.setattr(_set, "sets_of_copies", searched)
    monkeypatch.delattr("sklearn_convkernel.boosted._base.merged")
    ConvKernelClassifier(effort=0.02, pretrained=tiny_network(), **FIXED).fit(*digits)
    assert merged.call_count == searched.call_count == 1
