import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ZCATransformer,
)
from tests.models import every_estimator, outputs, small_features

FORMS = {
    "float32": lambda x: x.astype(np.float32),
    "float16": lambda x: x.astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "big-endian": lambda x: x.astype(">f4"),
    "Fortran order": np.asfortranarray,
    "negative strides": lambda x: x[::-1, :, ::-1].astype(np.float32)[::-1, :, ::-1],
    "list of arrays": list,
    "list of PIL images": lambda x: [Image.fromarray(image) for image in x],
    "series of arrays": lambda x: pd.Series(list(x)),
    "list of tensors": lambda x: list(torch.tensor(x)),
    "tensor that needs grad": lambda x: torch.tensor(x).float().requires_grad_(),
    "bfloat16 tensor": lambda x: torch.tensor(x).bfloat16(),
}


@pytest.fixture(autouse=True)
def torch_always_warns():
    """Otherwise torch warns of read-only memory only once in a process."""
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


@every_estimator()
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_float32_result_of_uint8(digits, fitted_on_digits, make, form):
    images, labels = digits[0][:120], digits[1][:120]
    expected = outputs(fitted_on_digits(make), images)
    actual = outputs(make().fit(form(images), torch.tensor(labels)), form(images))
    assert type(actual) is np.ndarray
    assert actual.dtype == expected.dtype == np.float32
    assert_allclose(actual, expected, atol=1e-4)


@every_estimator()
def test_read_only_float64_maps_give_float64(digits, make, tmp_path):
    images = digits[0] / 255
    np.save(tmp_path / "images.npy", images)
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    actual = outputs(make().fit(mapped, digits[1]), mapped)
    assert actual.dtype == np.float64
    assert_array_equal(actual, outputs(make().fit(images, digits[1]), images))
    assert_array_equal(images, mapped)


def test_every_arrangement_of_axes_gives_the_same_features(rng):
    last = rng.random((5, 6, 7, 3))
    first = last.transpose(0, 3, 1, 2)
    expected = small_features().fit_transform(last)
    assert_allclose(small_features().fit(last).transform(first), expected, atol=1e-7)
    for images in (first, last):
        flat = small_features(image_shape=images.shape[1:]).fit_transform(images.reshape(5, -1))
        assert_allclose(flat, expected, atol=1e-7)


def test_grey_images_need_no_channel_axis(rng):
    grey = rng.random((5, 6, 7))
    expected = small_features().fit_transform(grey)
    for images in (grey[:, None], grey[..., None], grey[..., None][..., ::-1], grey.tolist()):
        assert_array_equal(small_features().fit_transform(images), expected)


@pytest.mark.parametrize(
    ("shape", "data_format", "found"),
    [
        ((13, 8, 8), "auto", (13, 8, 8)),
        ((8, 8, 13), "auto", (13, 8, 8)),
        ((4, 4, 3), "auto", (3, 4, 4)),
        ((3, 8, 3), "channels_last", (3, 3, 8)),
        ((5, 6, 3), "channels_first", (5, 6, 3)),
        ((32,), "auto", (32, 1, 1)),
    ],
)
def test_the_channel_axis_is_found(shape, data_format, found):
    assert small_features(data_format=data_format).fit(np.ones((2, *shape))).image_shape_ == found


def test_palette_images_are_read_as_their_colours(digits):
    lossless = Image.Quantize.MEDIANCUT
    paletted = [Image.fromarray(image).quantize(method=lossless) for image in digits[0][:5]]
    expected = small_features().fit_transform(digits[0][:5])
    assert_array_equal(small_features().fit_transform(paletted), expected)


@pytest.mark.parametrize("batch_size", [50, 2560])
class TestAwkwardData:
    @pytest.fixture
    def model(self, batch_size):
        classifier = BoostedExpmKernelClassifier(batch_size=batch_size, random_state=0)
        return make_pipeline(ZCATransformer(), small_features(), classifier)

    def test_black_and_constant_images_among_others(self, digits, model):
        images = digits[0].copy()
        images[:3], images[3:6] = 0, 200
        assert model.fit(images, digits[1]).score(images[6:], digits[1][6:]) > 0.95

    @pytest.mark.parametrize("level", [0, 7])
    def test_nothing_but_constant_images_predicts_the_commonest_class(self, model, level):
        images, labels = np.full((60, 6, 6), level), np.repeat(["a", "b", "c"], [10, 40, 10])
        assert set(model.fit(images, labels).predict(images)) == {"b"}

    def test_duplicates_and_contradictions(self, digits, model):
        images, labels = np.tile(digits[0][:100], (2, 1, 1, 1)), np.tile(digits[1][:100], 2)
        labels[:3] = 9
        assert model.fit(images, labels).score(digits[0][100:], digits[1][100:]) > 0.75

    def test_a_class_with_one_member(self, digits, model):
        labels = np.array(["lone", *(f"digit {label}" for label in digits[1][1:])])
        assert model.fit(digits[0], labels).score(digits[0], labels) > 0.95
        assert "lone" in model.classes_

    def test_one_image_per_class(self, digits, model):
        assert model.fit(digits[0][:10], digits[1][:10]).score(digits[0][:10], digits[1][:10]) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_targets_that_float32_cannot_tell_apart_are_predicted_in_float64(rng, dtype):
    X = rng.integers(10, size=(40, 3)).astype(dtype)
    seconds = X @ [1.0, 2.0, 3.0]
    model = BoostedExpmKernelRegressor(random_state=0)
    assert model.fit(X, seconds).predict(X).dtype == np.float32
    assert_allclose(model.fit(X, 1.7e9 + seconds).predict(X) - 1.7e9, seconds, atol=1e-2)
