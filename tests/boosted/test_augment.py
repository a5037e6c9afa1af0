import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr
from torchvision.transforms import v2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    ZCATransformer,
)
from sklearn_convkernel.design import _plan
from tests.common.test_global_state import global_state
from tests.models import small_features

ROUNDS = {"flow_time": 300, "max_iter": 3, "early_stopping": False, "random_state": 0}


@pytest.fixture
def data(digits):
    return digits[0][:90] / 255, digits[1][:90]


def jitter(image):
    return image + 0.1 * torch.randn_like(image) + random.random() * np.random.rand()  # noqa: NPY002


@pytest.mark.parametrize(
    "features", [None, small_features(standardize=False)], ids=["pixels", "myrtle"]
)
@pytest.mark.filterwarnings("ignore:.*far outside")
def test_an_augmentation_that_is_always_the_same_trains_on_changed_images(data, features):
    images, labels = data
    model = BoostedExpmKernelRegressor(features=features, batch_size=40, **ROUNDS)
    expected = model.fit(images[:, :, ::-1], labels).predict(images)
    actual = model.set_params(augment=v2.RandomHorizontalFlip(1)).fit(images, labels)
    assert_allclose(actual.predict(images), expected, atol=1e-4)


def test_crops_train_a_model_of_whole_images(data):
    images, labels = data[0] + np.linspace(0, 0.1, 90)[:, None, None, None], data[1]
    features = small_features(bias=0, standardize=False, precision="float64")
    model = BoostedExpmKernelRegressor(features=features, batch_size=40, **ROUNDS)
    model.set_params(features__data_format="channels_last")
    expected = model.fit(images[:, 1:4, :3], labels).coef_
    model.set_params(augment=lambda image: image[:, 1:4, :3]).fit(images, labels)
    assert_allclose(model.coef_, expected, atol=1e-8)
    assert model.predict(images).shape == (90,)


def test_it_sees_whitened_training_images_one_by_one_and_anew_in_each_round(data):
    images, labels = data
    seen = []

    def spy(image):
        seen.append((image.clone(), float(torch.rand(()))))
        return image.zero_()

    model = BoostedExpmKernelRegressor(preprocess=ZCATransformer(), augment=spy, **ROUNDS)
    model.fit(images, labels).predict(images)
    whitened = ZCATransformer().fit_transform(images).transpose(0, 3, 1, 2)
    assert_allclose(np.stack([image for image, _ in seen]), np.tile(whitened, (3, 1, 1, 1)))
    assert len({draw for _, draw in seen}) == 3 * 90


def test_random_state_seeds_every_generator_and_leaves_them_alone(data):
    def fit(seed):
        settings = ROUNDS | {"random_state": seed}
        return BoostedExpmKernelRegressor(augment=jitter, **settings).fit(*data).coef_

    before = global_state(), random.getstate()
    assert_array_equal(fit(0), fit(0))
    assert not np.allclose(fit(0), fit(1))
    assert (global_state(), random.getstate()) == before


def test_a_transform_with_its_own_generator_is_drawn_once_for_both_passes(data, monkeypatch):
    def fit():
        own = np.random.default_rng(0)
        model = BoostedExpmKernelRegressor(
            augment=lambda image: image + own.random(), features=small_features(), **ROUNDS
        )
        return model.fit(*data).coef_

    expected = fit()
    monkeypatch.setattr(_plan, "_MOST_BATCH_BYTES", 0)
    assert_allclose(fit(), expected)


def test_flips_teach_the_model_mirror_images(digits):
    images, labels = digits
    model = BoostedExpmKernelClassifier(features=small_features(), random_state=0)
    plain, augmented = (
        model.set_params(augment=augment)
        .fit(images[:200], labels[:200])
        .score(images[200:, :, ::-1], labels[200:])
        for augment in (None, v2.RandomHorizontalFlip())
    )
    assert plain < 0.6 < 0.7 < augmented


def test_a_search_clones_a_model_with_a_bare_crop(data):
    model = BoostedExpmKernelClassifier(
        augment=v2.RandomCrop(7), features=small_features(), **ROUNDS
    )
    grid = {"boostedexpmkernelclassifier__max_iter": [1, 2]}
    search = GridSearchCV(make_pipeline(ZCATransformer(), model), grid, cv=2, error_score="raise")
    assert search.fit(*data).best_estimator_[-1].augment.size == (7, 7)
    assert "RandomCrop" in estimator_html_repr(search)


def test_flat_rows_are_augmented_as_images(data):
    images, labels = data
    model = BoostedExpmKernelRegressor(
        augment=v2.RandomCrop(6), features=small_features(), **ROUNDS
    )
    expected = model.fit(images, labels).coef_
    model.set_params(features__image_shape=(8, 8, 3)).fit(images.reshape(90, -1), labels)
    assert_array_equal(model.coef_, expected)


def test_a_pipeline_of_features_says_what_shape_flat_rows_have(data):
    images, labels = data
    model = BoostedExpmKernelRegressor(augment=torch.fliplr, features=small_features(), **ROUNDS)
    expected = model.fit(images, labels).coef_
    model.set_params(features=make_pipeline(small_features(image_shape=(8, 8, 3))))
    assert_allclose(model.fit(images.reshape(90, -1), labels).coef_, expected)
    with pytest.raises(ValueError, match=r"augment needs images.*Reshape X"):
        model.set_params(features=None).fit(images.reshape(90, -1), labels)


@pytest.mark.parametrize("augment", [v2.ColorJitter(0.2), v2.GaussianNoise(), v2.RandAugment()])
def test_a_transform_that_clips_to_one_is_refused_for_other_ranges(data, augment):
    images, labels = data[0][:40], data[1][:40]
    model = BoostedExpmKernelRegressor(augment=augment, **ROUNDS | {"max_iter": 1})
    model.fit(images, labels)
    with pytest.raises(ValueError, match="X / 255"):
        model.fit((255 * images).astype(np.uint8), labels)
    with pytest.raises(ValueError, match="do not whiten"):
        model.set_params(preprocess=ZCATransformer()).fit(images, labels)


@pytest.mark.parametrize("preprocess", [None, ZCATransformer()])
def test_small_padded_crops_are_not_taken_for_clipping(digits, preprocess):
    model = BoostedExpmKernelRegressor(
        preprocess=preprocess, augment=v2.RandomCrop(4, 2), features=small_features(), **ROUNDS
    )
    assert model.fit(digits[0][:90, :, :, 2] // 4, digits[1][:90]).n_iter_ == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment": v2.RandomCrop(6)}, "Only MyrtleRandomFeatures"),
        ({"augment": v2.RandomResize(4, 8), "features": small_features()}, "fixed size"),
        ({"augment": v2.Grayscale(), "features": small_features()}, r"returned shape \(1, 8, 8\)"),
        ({"augment": lambda image: None}, r"returned shape \(\)"),
        ({"augment": torch.log}, "NaN or infinity"),
        ({"augment": jitter, "solver": "dual"}, "primal solver"),
        ({"augment": jitter, "kernel": MyrtleKernel()}, "invariance='flip'"),
    ],
)
def test_augmentations_that_cannot_work_are_explained(data, settings, message):
    with pytest.raises(ValueError, match=message):
        BoostedExpmKernelRegressor(**settings, **ROUNDS).fit(*data)


def test_a_batch_too_large_to_augment_is_refused(free_memory):
    free_memory(10**7)
    with pytest.raises(MemoryError, match=r"Augmenting a batch of 20 images.*batch_size"):
        BoostedExpmKernelRegressor(augment=jitter, **ROUNDS).fit(np.ones((20, 200, 200)), range(20))
