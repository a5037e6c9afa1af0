import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn.exceptions import NotFittedError

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from tests.models import every_estimator, outputs, small_features

BAD_SAMPLES = {
    "NaN": np.full((300, 8, 8, 3), np.nan),
    "infinity": np.full((300, 8, 8, 3), np.inf),
    "0 sample": np.zeros((0, 8, 8, 3)),
    "Complex": np.zeros((300, 8, 8, 3), complex),
    "sample 1 has": [np.zeros((8, 8, 3)), np.zeros((8, 9, 3))],
    "Collect its images": torch.utils.data.TensorDataset(torch.zeros(300, 8, 8, 3)),
    "in loader.dataset": torch.utils.data.DataLoader(torch.zeros(300, 8, 8, 3)),
    "such as data.images": {"images": np.zeros((300, 8, 8, 3))},
    "X is one image": Image.new("RGB", (8, 8)),
    "load_images": ["photo.jpg"] * 300,
}


@every_estimator()
@pytest.mark.parametrize("message", BAD_SAMPLES)
def test_bad_samples_are_named_and_leave_the_model_usable(digits, fitted_on_digits, make, message):
    images, model = digits[0][:120], fitted_on_digits(make)
    before = outputs(model, images)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(BAD_SAMPLES[message], digits[1])
    with pytest.raises((ValueError, TypeError), match=message):
        outputs(model, BAD_SAMPLES[message])
    assert_array_equal(outputs(model, images), before)


@every_estimator()
@pytest.mark.parametrize("shape", [(9, 9, 3), (16, 4, 3), (8, 8), (8, 8, 4)])
def test_another_image_shape_is_refused(fitted_on_digits, make, shape):
    with pytest.raises(ValueError, match=r"fitted on samples of shape \(8, 8, 3\)"):
        outputs(fitted_on_digits(make), np.zeros((2, *shape)))


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({}, (3, 8, 3), "ambiguous.*data_format"),
        ({}, (5, 6, 7), "ambiguous"),
        ({}, (8, 8, 8), r"ambiguous.*volumes.*X\[..., None\]"),
        ({}, (3, 3, 200), "for 3x200 pixels of 3 channels, or .* for 3x3 pixels of 200 channels"),
        ({}, (200, 3, 3), "for 3x3 pixels of 200 channels, or .* for 200x3 pixels of 3 channels"),
        ({}, (4, 4, 40), "ambiguous"),
        ({}, (784,), r"image_shape.*\(28, 28\)"),
        ({}, (3072,), r"\(32, 32, 3\) or \(3, 32, 32\)"),
        ({}, (33,), "image_shape"),
        ({}, (2, 2, 2, 2), "Images must have shape"),
        ({"image_shape": (8, 9)}, (64,), "does not fit"),
        ({"image_shape": (4, 16)}, (8, 8), "does not fit"),
        ({"image_shape": 64}, (64,), "two to four integers"),
    ],
)
def test_unclear_image_shapes_are_refused(settings, shape, message):
    with pytest.raises(ValueError, match=message):
        MyrtleRandomFeatures(**settings).fit(np.zeros((2, *shape)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros(20), "one class"),
        (np.linspace(0, 1, 20), "continuous"),
        (np.full(20, np.nan), "NaN"),
        (np.arange(7), "inconsistent numbers"),
    ],
)
def test_bad_labels_leave_the_classifier_usable(digits, labels, message):
    model = BoostedExpmKernelClassifier().fit(*digits)
    before = model.predict(digits[0])
    with pytest.raises(ValueError, match=message):
        model.fit(np.ones((20, 5)), labels)
    assert_array_equal(model.predict(digits[0]), before)


def test_an_interrupted_fit_leaves_the_model_as_it_was(digits):
    def interrupt(left, right):
        raise KeyboardInterrupt

    model = BoostedExpmKernelClassifier(kernel=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*digits)
    with pytest.raises(NotFittedError):
        model.predict(digits[0])


@pytest.mark.parametrize(
    ("cls", "name", "values"),
    [
        (ZCATransformer, "regularization", [-1, np.nan, "none"]),
        (ZCATransformer, "n_components", [0, 0.5]),
        (ZCATransformer, "solver", ["svd"]),
        (ZCATransformer, "device", ["gpu", "cuda:x", None]),
        (ZCATransformer, "verbose", ["yes"]),
        (MyrtleRandomFeatures, "architecture", ["myrtle6", (), ("pool", 2), (2, 0), (2.5,), 5]),
        (MyrtleRandomFeatures, "n_components", [0, 1e4, True]),
        (MyrtleRandomFeatures, "windows", ["median", (), None, ("mean", 3)]),
        (MyrtleRandomFeatures, "filters", ["data", True]),
        (MyrtleRandomFeatures, "scale_channels", ["robust", None]),
        (ZCATransformer, "method", ["patches", None]),
        (MyrtleKernel, "architecture", [(1, "blur", 1)]),
        (ConvKernelClassifier, "effort", [0, "high"]),
        (ConvKernelClassifier, "invariance", ["rotate"]),
        (ConvKernelClassifier, "windows", ["median", ()]),
        (ConvKernelClassifier, "whiten", ["yes"]),
        (ConvKernelClassifier, "kernel", ["precomputed"]),
        (MyrtleRandomFeatures, "bias", [-1, np.inf]),
        (MyrtleRandomFeatures, "invariance", ["rotate", True]),
        (MyrtleRandomFeatures, "backend", ["numba"]),
        (MyrtleRandomFeatures, "precision", ["float16"]),
        (MyrtleKernel, "activation", ["tanh", None]),
        (MyrtleKernel, "final_activation", ["relu"]),
        (MyrtleKernel, "checkpoint_dir", [True]),
        (BoostedExpmKernelRegressor, "kernel", ["sigmoid", np.eye(2), MyrtleKernel]),
        (BoostedExpmKernelRegressor, "flow_time", [0, np.inf, None]),
        (BoostedExpmKernelRegressor, "learning_rate", [0, 3]),
        (BoostedExpmKernelRegressor, "coverage", [0, 1.5]),
        (BoostedExpmKernelRegressor, "batch_size", [1]),
        (BoostedExpmKernelRegressor, "max_iter", [0]),
        (BoostedExpmKernelRegressor, "augment", ["flip", [torch.fliplr], torch.nn.Dropout]),
        (BoostedExpmKernelRegressor, "n_jobs", [0, 1.5]),
        (BoostedExpmKernelRegressor, "checkpoint_dir", [True]),
        (BoostedExpmKernelRegressor, "cv", [1, 1.0, None, "kfold"]),
        (BoostedExpmKernelRegressor, "features", ["myrtle5", MyrtleRandomFeatures]),
        (
            BoostedExpmKernelClassifier,
            "class_weight",
            ["auto", {0: -1}, dict.fromkeys(range(10), 0)],
        ),
    ],
)
def test_bad_parameters_are_named(digits, cls, name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            cls(**{name: value}).fit(*digits)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MyrtleRandomFeatures(backend="fused", precision="float64"), "runs in float32"),
        (MyrtleRandomFeatures(filters="adapted", filter_transformer=ZCATransformer()), "random"),
        (ZCATransformer(method="local", n_components=3), "need method='global'"),
        (BoostedExpmKernelRegressor(kernel="rbf", solver="primal"), "needs kernel='linear'"),
        (BoostedExpmKernelRegressor(kernel="precomputed"), "must be square"),
        (
            BoostedExpmKernelRegressor(kernel="precomputed", features=small_features()),
            "features=None",
        ),
    ],
)
def test_settings_that_exclude_each_other_are_refused(digits, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*digits)


@every_estimator()
def test_cuda_asked_for_and_absent(digits, make, monkeypatch):
    model = make().fit(*digits)
    before = outputs(model, digits[0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match=r"finds 0 CUDA devices.*device='auto'"):
        model.set_params(device="cuda").fit(*digits)
    assert_array_equal(outputs(model.set_params(device="auto"), digits[0]), before)


def test_too_many_features_are_refused_with_the_size_and_the_way_out(digits):
    features = MyrtleRandomFeatures(n_components=10**13)
    with pytest.raises(MemoryError, match=r"12,000,000\.00 GB.*features="):
        features.fit_transform(digits[0])
    with pytest.raises(MemoryError, match="fewer features"):
        BoostedExpmKernelClassifier(features=features).fit(*digits)


def test_too_large_a_batch_is_refused():
    with pytest.raises(MemoryError, match="Lower batch_size"):
        BoostedExpmKernelRegressor(kernel="rbf", batch_size=10**6).fit(
            np.ones((10**6, 1)), np.ones(10**6)
        )


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (ZCATransformer(), (4100, 1000), "Lower n_components"),
        (small_features(), (1, 1000, 1000), "smaller images"),
    ],
)
def test_work_too_large_for_the_free_memory_is_refused(free_memory, model, shape, message):
    free_memory(10**7)
    with pytest.raises(MemoryError, match=message):
        model.fit_transform(np.ones(shape, np.uint8))


@every_estimator()
def test_one_grey_image_is_told_to_get_a_leading_axis(digits, make):
    grey = digits[0][..., 0]
    with pytest.raises(ValueError, match=r"image\[None\]"):
        outputs(make().fit(grey, digits[1]), grey[0])
