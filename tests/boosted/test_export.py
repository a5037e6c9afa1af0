import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    MyrtleKernel,
    MyrtleRandomFeatures,
    VolumeFeatures,
    ZCATransformer,
)
from sklearn_convkernel.boosted import _heat_maps, _workspace
from sklearn_convkernel.design import _plan
from sklearn_convkernel.plot import HeatMapDisplay
from tests.boosted.test_streaming import RootOfBlocks
from tests.models import small_features
from tests.saved.test_saved import FORMATS, load

WHITE = {"preprocess": ZCATransformer()}
THESIS = {
    "preprocess": ZCATransformer(normalize=True),
    "features": small_features(architecture="myrtle5", bias=0, standardize=False),
}
ALL_WINDOWS = ("mean", "quadrants", "max")
CASES = {
    "pixels": ({}, (7, 9, 3)),
    "table": ({"solver": "dual"}, (5,)),
    "whitened": (WHITE, (7, 9)),
    "thesis": (THESIS, (7, 9, 3)),
    "random filters": ({"features": small_features(filters="random", invariance="flip")}, (9, 9)),
    "dihedral": (
        {**WHITE, "features": small_features(invariance="dihedral", windows=ALL_WINDOWS)},
        (3, 7, 10),
    ),
    "two blocks": ({"features": MyrtleRandomFeatures(n_components=4500)}, (6, 6, 5)),
    "signal": ({**WHITE, "features": small_features()}, (40, 2)),
    "flat": (
        {
            "preprocess": ZCATransformer(image_shape=(6, 6, 3)),
            "features": small_features(image_shape=(6, 6, 3)),
        },
        (108,),
    ),
    "rbf": ({**WHITE, "features": small_features(), "kernel": "rbf"}, (8, 8, 3)),
    "poly": ({"features": small_features(), "kernel": "poly"}, (8, 8)),
    "laplacian": ({"kernel": "laplacian"}, (4, 4)),
}


def fitted(name, rng, dtype=np.float32, n_classes=3):
    settings, shape = CASES[name]
    y = np.arange(60) % n_classes
    X = np.clip(
        100 + 30 * rng.standard_normal((n_classes, *shape))[y] + rng.normal(0, 15, (60, *shape)),
        0,
        255,
    )
    model = BoostedExpmKernelClassifier(random_state=0, **settings)
    return model.fit(X[:45].astype(dtype), y[:45]), X[45:].astype(dtype)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.ptp(expected))


@pytest.mark.parametrize(("dtype", "n_classes"), [(np.uint8, 3), (np.float64, 2)])
@pytest.mark.parametrize("name", CASES)
def test_the_module_gives_the_scores(rng, name, dtype, n_classes):
    model, X = fitted(name, rng, dtype, n_classes)
    assert_close(model.to_torch()(torch.tensor(X)).numpy(), model.decision_function(X))


@pytest.mark.parametrize("name", ["pixels", "thesis", "dihedral", "rbf"])
@pytest.mark.filterwarnings("ignore:.*far outside")
def test_missing_and_wild_pixels_are_read_alike_and_have_finite_gradients(rng, name):
    model, X = fitted(name, rng)
    X[0, 1, 2], X[1, 2, 1], X[2] = np.nan, 700, X[2].mean()
    scores = model.to_torch()(pixels := torch.tensor(X, requires_grad=True))
    assert_close(scores.detach().numpy(), model.decision_function(X))
    [gradient] = torch.autograd.grad(scores[:, 0].sum(), pixels)
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_a_regressors_module_keeps_the_targets_shape_and_offset(digits, rng, shape):
    y = 1e9 + np.multiply.outer(digits[1], np.ones(shape))
    model = BoostedExpmKernelRegressor(features=small_features()).fit(digits[0], y)
    assert_close(model.to_torch()(torch.tensor(digits[0])).numpy(), model.predict(digits[0]))


def test_int8_features_are_rounded_alike(digits, monkeypatch):
    monkeypatch.setattr(_plan, "_FEWEST_INT8_ROWS", 1)
    monkeypatch.setattr(_workspace, "has_fast_int8", lambda device: True)
    model = ConvKernelClassifier(effort=0.15, kernel="rbf", invariance=None, random_state=0)
    model.set_params(windows=ALL_WINDOWS).fit(digits[0][:200], digits[1][:200])
    assert model.estimator_.int8_features_
    new = digits[0][200:220]
    assert_close(model.to_torch()(torch.tensor(new)).numpy(), model.decision_function(new))


@pytest.mark.parametrize("name", ["classifier-primal", "classifier-dual", "regressor-primal"])
def test_a_format_1_model_is_exported_and_explained(name):
    saved = load(FORMATS[0] / f"{name}.pickle")
    assert_close(saved["model"].to_torch()(torch.tensor(saved["X"])).numpy(), saved["expected"])
    assert saved["model"].explain(saved["X"]).shape == (24, 5, 4)


@pytest.mark.parametrize("name", ["thesis", "rbf"])
def test_torch_export_takes_any_number_of_images(rng, name):
    model, X = fitted(name, rng)
    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(model.to_torch(), (torch.tensor(X[:2]),), dynamic_shapes=shapes)
    assert_close(program.module()(torch.tensor(X)).numpy(), model.decision_function(X))


def test_onnx_runs_without_torch_or_this_package(digits, tmp_path):
    model = ConvKernelClassifier(effort=0.05, invariance="flip", whiten=True, windows=ALL_WINDOWS)
    images, names = digits[0][:, :7], np.array(["ok", "Kratzer", "凹み"])
    model.fit(images[:200], names[digits[1][:200] % 3]).to_onnx(tmp_path / "m.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
    assert b"sklearn_convkernel/" not in (tmp_path / "m.onnx").read_bytes()
    np.save(tmp_path / "images.npy", images := images[200:].astype(np.float32))
    script = """
import sys
import warnings
sys.modules["torch"] = sys.modules["sklearn_convkernel"] = None
import json, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
names = ["labels", "probabilities", "novelty"]
labels, *rest = session.run(names, {"samples": np.load("images.npy")})
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
np.savez("results.npz", classes, labels.astype(str), *rest)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as results:
        classes, labels, probabilities, novelty = results.values()
    assert_array_equal(classes, model.classes_)
    assert_array_equal(labels, model.predict(images))
    assert_close(probabilities, model.predict_proba(images))
    assert_allclose(novelty, model.novelty(images), atol=1e-3)


@pytest.mark.parametrize("kind", ["two classes", "labels", "numbers"])
def test_onnx_predicts_every_kind_of_target(digits, tmp_path, kind):
    X, y = digits[0].astype(np.int32) + 10**9 * (kind == "numbers"), digits[1]
    y = {"two classes": y > 4, "labels": np.int64(y[:, None] > [3, 6]), "numbers": y}[kind]
    cls = BoostedExpmKernelRegressor if kind == "numbers" else BoostedExpmKernelClassifier
    model = cls(preprocess=ZCATransformer()).fit(X, y)
    model.to_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    first, *rest = session.run(None, {"samples": X.astype(float if kind == "numbers" else "f4")})
    assert_allclose(first * 1.0, model.predict(X) * 1.0, atol=1e-3)
    if kind != "numbers":
        assert_close(rest[0], model.predict_proba(X))


def test_onnx_takes_volumes(rng, tmp_path):
    X, y = rng.standard_normal((30, 7, 6, 6), np.float32), np.arange(30) % 2
    features = VolumeFeatures(small_features(architecture=(2,), windows="mean"), keep_depth=True)
    model = BoostedExpmKernelClassifier(features=features).fit(X + y[:, None, None, None], y)
    model.to_onnx(tmp_path / "m.onnx")
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"samples": X[:5] + 0.5})
    assert_close(results[1], model.predict_proba(X[:5] + 0.5))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_from_an_example_of_one_image_takes_any_number(digits, tmp_path):
    model = BoostedExpmKernelClassifier(features=small_features(windows="mean")).fit(*digits)
    images = digits[0][:5].astype(np.float32)
    example, shapes = (torch.tensor(images[:1]),), ({0: "n"},)
    torch.onnx.export(model.to_torch(), example, tmp_path / "m.onnx", dynamic_shapes=shapes)
    [scores] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"samples": images})
    assert_close(scores, model.decision_function(images))


@pytest.mark.parametrize("name", ["pixels", "thesis", "two blocks", "rbf", "laplacian"])
def test_the_module_gives_probabilities_and_novelty(rng, name):
    model, X = fitted(name, rng)
    probabilities, novelty = model.to_torch(("probabilities", "novelty"))(torch.tensor(X))
    assert_close(probabilities.numpy(), model.predict_proba(X))
    assert_allclose(novelty.numpy(), model.novelty(X), atol=2e-3)
    with pytest.raises(ValueError, match="output must be"):
        model.to_torch("labels")


@pytest.mark.parametrize("whiten", [True, False])
def test_integers_with_a_large_offset_keep_their_precision(digits, whiten):
    images, labels = digits[0].astype(np.int32) + 10**9, digits[1]
    model = BoostedExpmKernelClassifier(features=small_features(), random_state=0)
    model.set_params(preprocess=ZCATransformer() if whiten else None)
    expected = model.fit(*digits).decision_function(digits[0])
    assert_allclose(model.fit(images, labels).decision_function(images), expected, atol=0.02)
    assert_close(model.to_torch()(torch.tensor(images)).numpy(), model.decision_function(images))


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_the_module_of_an_rbf_model_holds_no_float64(digits, dtype):
    model = ConvKernelClassifier(effort=0.1, kernel="rbf", random_state=0)
    module = model.fit(digits[0].astype(dtype), digits[1]).to_torch(("scores", "novelty"))
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize("method", ["to_torch", "explain"])
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"kernel": MyrtleKernel((1,))}, "kernel=MyrtleKernel"),
        ({"kernel": rbf_kernel, "features": small_features()}, "kernel=rbf_kernel"),
        ({"preprocess": FunctionTransformer(np.sqrt)}, "preprocess=FunctionTransformer"),
        ({"features": RootOfBlocks(n_components=64)}, "features=RootOfBlocks"),
    ],
)
def test_other_steps_are_refused_by_name(digits, method, settings, name):
    model = BoostedExpmKernelRegressor(**settings).fit(digits[0][:20], digits[1][:20])
    with pytest.raises(ValueError, match=f"{method} does not support {name}"):
        getattr(model, method)(*[digits[0][:2]] * (method == "explain"))


@pytest.mark.xdist_group("gradients")
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("table", "laplacian")])
def test_a_heat_map_sums_to_the_scores_slope_on_the_way_from_a_blurred_image(rng, name):
    model, X = fitted(name, rng, np.float64)
    maps, X = model.explain(X[:2], target=[2, 0]), X[:2]
    # The flat rows are images with their channels last.
    images = X.reshape(2, 6, 6, 3) if name == "flat" else X
    axes = (2, 3) if name == "dihedral" else (1, 2)
    # The lines of a signal are in their own units.
    channels = model.preprocess_.channels_ if name == "signal" else {"mean": 0, "scale": 1}
    images = (images - channels["mean"]) / channels["scale"]
    blurred = gaussian_filter(images, np.divide(maps.shape[1:], 4), axes=axes)
    detail = ((images - blurred) * channels["scale"]).reshape(X.shape)
    if model.features_ is not None:
        model.features_.set_params(precision="float64")
    with warnings.catch_warnings(action="ignore"):
        scores = [
            [model.decision_function(X + (step - 1 + nudge) * detail) for nudge in (0, 1e-7)]
            for step in _heat_maps._STEPS
        ]
    slopes = np.diff(scores, axis=1).mean(axis=(0, 1))[[0, 1], [2, 0]] / 1e-7
    assert_allclose(maps.sum(axis=(1, 2)), slopes, atol=5e-3 * np.abs(maps).sum())


@pytest.mark.xdist_group("gradients")
def test_a_scratch_on_a_texture_is_hot_along_its_length(rng):
    images = 3 * gaussian_filter(rng.standard_normal((160, 32, 32)), 1.5, axes=(1, 2))
    labels, masks = np.arange(160) % 2, np.zeros(images.shape, bool)
    for mask, (y, x) in zip(masks[1::2], rng.integers(2, [30, 10], size=(80, 2)), strict=True):
        mask[y, x : x + 20] = True
    images += 2 * masks
    model = ConvKernelClassifier(effort=0.1, invariance=None, random_state=0)
    maps = model.fit(images[:120], labels[:120]).explain(images[121::2], 1)
    hottest = maps >= np.sort(maps.reshape(20, -1))[:, -20, None, None]
    assert (hottest & masks[121::2]).sum() / masks[121::2].sum() > 0.8


@pytest.mark.xdist_group("gradients")
def test_the_hottest_pixel_is_on_the_mark(rng):
    images, labels = 0.3 * rng.standard_normal((200, 24, 30)), np.array(["dot", "ring"] * 100)
    corners = rng.integers([20, 26], size=(200, 2))
    for image, label, (y, x) in zip(images, labels, corners, strict=True):
        image[y : y + 4, x : x + 4] += 2
        image[y + 1 : y + 3, x + 1 : x + 3] -= 4 * (label == "ring")
    model = ConvKernelClassifier(effort=0.2, random_state=0).fit(images[:150], labels[:150])
    maps = model.explain(images[150:])
    peaks = np.column_stack(np.unravel_index(maps.reshape(50, -1).argmax(axis=1), (24, 30)))
    assert np.isin(peaks - corners[150:], range(4)).all(axis=1).mean() >= 0.9
    assert_allclose(model.explain(images[150:151]), maps[:1], atol=1e-5)
    assert_allclose(model.explain(images[:3], "dot"), -model.explain(images[:3], "ring"))
    with pytest.raises(ValueError, match="one of the classes"):
        model.explain(images[:3], "cross")


@pytest.mark.xdist_group("gradients")
def test_each_of_several_targets_has_its_own_map_on_either_backend(digits):
    images, y = digits[0], np.column_stack([digits[1], -2 * digits[1]])
    model = BoostedExpmKernelRegressor(features=small_features(), random_state=0).fit(images, y)
    with torch.inference_mode():
        maps = model.explain(images[:20])
    assert maps.shape == (20, 2, 8, 8)
    assert_close(maps[:, 1], -2 * maps[:, 0])
    plain = clone(model).set_params(features__backend="torch").fit(images, y)
    assert_allclose(plain.explain(images[:20], 1), maps[:, 1], atol=1e-2 * np.ptp(maps))


@pytest.mark.xdist_group("gradients")
def test_the_display_draws_each_image_above_its_map_with_labels_as_text(digits):
    labels = np.array(["$\\nothing$", "b"])[digits[1] % 2]
    model = BoostedExpmKernelClassifier(features=small_features()).fit(digits[0], labels)
    display = HeatMapDisplay.from_estimator(model, list(digits[0][:3]), target=labels[:3])
    display.figure_.canvas.draw()
    assert [label.get_text() for label in display.ax_.get_xticklabels()] == labels[:3].tolist()
    assert_allclose(display.ax_.images[3].get_array(), model.explain(digits[0][:3], labels[:3])[1])
    pyplot.close(display.figure_)
    with pytest.raises(ValueError, match="at most 16"):
        HeatMapDisplay.from_estimator(model, digits[0])


def test_onnx_takes_a_float64_table_with_timestamps(rng, tmp_path):
    X = rng.uniform(0, 300, (100, 2))
    y, X = X[:, 0] > 150, np.add(X, [1.7e9, 0])
    model = BoostedExpmKernelClassifier(random_state=0).fit(X, y)
    model.to_onnx(tmp_path / "m.onnx")
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"samples": X})
    assert_close(results[1], model.predict_proba(X))


def test_a_module_that_is_cast_to_float32_no_longer_reads_float64(digits):
    X = digits[0].astype(np.int32) + 10**9
    module = BoostedExpmKernelClassifier(preprocess=ZCATransformer()).fit(X, digits[1]).to_torch()
    assert module.reads_wide
    assert not module.float().reads_wide
