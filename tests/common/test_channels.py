"""Bands in any unit, outliers, missing pixels, and a change of unit after the fit."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from sklearn_convkernel._pixels import channels
from tests.models import every_estimator, outputs, small_features
from tests.references import relative_error

DIGITS = load_digits()
IMAGES, LABELS = DIGITS.images[:900], DIGITS.target[:900]

with_and_without_whitening = pytest.mark.parametrize("whiten", [True, False])
every_transformer = pytest.mark.parametrize(
    "make", [ZCATransformer, small_features, lambda **s: MyrtleKernel((1, "pool", 1), **s)]
)


def accuracy(images, whiten):
    labels = DIGITS.target[: len(images)]
    model = make_pipeline(
        ZCATransformer() if whiten else "passthrough",
        MyrtleRandomFeatures(random_state=0),
        BoostedExpmKernelClassifier(random_state=0),
    )
    return model.fit(images[::2], labels[::2]).score(images[1::2], labels[1::2])


@cache
def clean_accuracy(whiten):
    return accuracy(IMAGES, whiten)


@with_and_without_whitening
def test_a_loud_band_does_not_drown_a_quiet_one(rng, whiten):
    images = np.stack([DIGITS.images, 100 * rng.permutation(DIGITS.images)], axis=-1)
    assert accuracy(images, whiten) > 0.96


@every_transformer
@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 6, 5), 3), ((5, 6, 6), 1), ((6, 7, 3), 3), ((48, 3), 2), ((3, 48), 1)]
)
def test_a_channels_unit_and_offset_have_no_effect(rng, make, shape, axis):
    images = rng.standard_normal((20, *shape))
    per_channel = [side if at == axis else 1 for at, side in enumerate(images.shape)]
    changed = (images + rng.uniform(-1e3, 1e3, per_channel)) * 10 ** rng.uniform(-9, 9, per_channel)
    assert relative_error(make().fit_transform(changed), make().fit_transform(images)) < 1e-4


def test_whitening_scales_bands_whichever_end_they_are_at(rng):
    images, units = rng.standard_normal((30, 5, 5, 5)), 10.0 ** np.arange(5)
    expected = ZCATransformer().fit_transform(images)
    for changed in (images * units, images * units[:, None, None]):
        assert_allclose(ZCATransformer().fit_transform(changed), expected, atol=1e-8)


def test_scaling_is_standardising_where_nothing_is_an_outlier(rng):
    images = rng.random((20, 6, 6, 3)) * [1, 10, 100]
    standard = (images - images.mean(axis=(0, 1, 2))) / images.std(axis=(0, 1, 2))
    for make in (ZCATransformer, small_features):
        expected = make(scale_channels=False).fit_transform(standard)
        assert relative_error(make().fit_transform(images), expected) < 1e-5


@pytest.mark.parametrize(
    "model", [ZCATransformer(normalize=True), small_features(bias=0), MyrtleKernel(bias=0)]
)
def test_the_thesis_settings_do_not_scale(digits, model):
    assert not model.fit(digits[0]).scale_channels_


@with_and_without_whitening
@pytest.mark.parametrize("outlier", [1e9, -2147483648, -3.4e38, 65535])
def test_a_few_outliers_cost_at_most_a_point(rng, whiten, outlier):
    images = IMAGES.astype(np.float32)
    images[0:20:2, 3, 4] = outlier * rng.uniform(0.5, 1, 10)
    assert accuracy(images, whiten) >= clean_accuracy(whiten) - 0.01


def test_outliers_are_compressed_reversibly(rng):
    images = rng.standard_normal((50, 6, 6, 3))
    images[0, 0, 0] = 1e9, -1e4, 30
    zca = ZCATransformer().fit(images)
    assert np.abs(zca.transform(images)).max() < 20
    assert_allclose(zca.inverse_transform(zca.transform(images)), images, rtol=1e-7, atol=1e-9)


def test_sources_on_a_dark_sky_are_no_outliers(rng):
    images = rng.standard_normal((100, 32, 32))
    images[:, 9:11, 9:11] += rng.uniform(300, 900, (100, 1, 1))
    assert ZCATransformer().fit(images).channels_["high"] > images.max()


def test_many_scattered_outliers_are_compressed_and_reported(rng):
    images, is_hit = IMAGES.copy(), rng.random(IMAGES.shape) < 0.03
    images[is_hit] = 10 ** rng.uniform(3, 5, is_hit.sum())
    with pytest.warns(UserWarning, match="in 3% of the pixels"):
        assert ZCATransformer().fit(images).channels_["scale"] == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(
    "make", [ZCATransformer, small_features, lambda: small_features(invariance="flip")]
)
@pytest.mark.parametrize(("shape", "axis"), [((40, 20), 2), ((20, 30), 1), ((3, 5, 30), 3)])
def test_channels_that_the_shape_does_not_show_are_found_by_their_units(rng, make, shape, axis):
    images = rng.standard_normal((50, *shape))
    loud, louder = (np.moveaxis(images.copy(), axis, 0) for _ in range(2))
    loud[3] *= 1e2
    louder[3] *= 1e5
    results = [make().fit_transform(np.moveaxis(x, 0, axis)) for x in (loud, louder)]
    assert relative_error(*results) < 1e-4


def test_a_hot_pixel_in_every_image_is_an_outlier(rng):
    images = rng.standard_normal((100, 32, 32))
    images[:, 9, 9] = 900
    assert ZCATransformer().fit(images).channels_["scale"] == pytest.approx(1, abs=0.02)


def test_a_channel_of_rare_events_is_scaled_although_the_sample_misses_them(rng, monkeypatch):
    monkeypatch.setattr(channels, "_SAMPLE_VALUES", 1)
    images = rng.random((2000, 5, 5, 2))
    images[..., 1] = 0
    images[[7, 1500], 2, 2, 1] = 1
    scales = [
        ZCATransformer().fit(images * [1, unit]).channels_["scale"][0, 0, 1] for unit in (1, 1e-6)
    ]
    assert scales[1] == pytest.approx(1e-6 * scales[0])


@pytest.mark.parametrize("n_images", [40, 300])
def test_rounding_in_a_constant_channel_is_not_magnified(digits, n_images):
    images = np.insert(digits[0][:n_images], 1, 255, axis=3)
    assert_array_equal(ZCATransformer().fit_transform(images)[..., 1], 0)


@every_estimator()
def test_a_region_of_fill_values_is_reported(digits, make):
    images = digits[0][:60].astype(np.int16)
    images[::3, :2] = -9999
    with pytest.warns(UserWarning, match="mask") as caught:
        make().fit(images, digits[1][:60])
    assert "is -9999 in 8% of the pixels" in str(caught[0].message)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (ZCATransformer(), (64,)),
        (ZCATransformer(normalize=True), (8, 8)),
        (small_features(bias=0), (8, 8)),
        (BoostedExpmKernelClassifier(), (8, 8)),
    ],
)
def test_an_outlier_that_nothing_compresses_is_named(model, shape):
    images = IMAGES[:100].copy()
    images[37, 2, 2] = 1e9
    with pytest.warns(UserWarning, match="Sample 37 holds values so far"):
        model.fit(images.reshape(-1, *shape), LABELS[:100])


def test_a_kernel_on_raw_bands_of_unlike_scales_says_so(digits):
    with pytest.warns(UserWarning, match="hardly sees.*ZCATransformer"):
        BoostedExpmKernelClassifier(kernel="rbf").fit(digits[0] * [1, 1, 1e3], digits[1])


def flatten(images):
    return images.reshape(len(images), -1)


@pytest.mark.parametrize(
    "make",
    [
        ZCATransformer,
        lambda: ZCATransformer(normalize=True),
        small_features,
        lambda: MyrtleKernel((1,)),
        lambda: BoostedExpmKernelRegressor(kernel="rbf", flow_time=10),
        lambda: BoostedExpmKernelRegressor(kernel=MyrtleKernel((1,)), flow_time=10),
        lambda: BoostedExpmKernelRegressor(preprocess=ZCATransformer(), flow_time=0.01),
        lambda: BoostedExpmKernelRegressor(
            features=make_pipeline(FunctionTransformer(flatten), PCA(5)), flow_time=1e-4
        ),
        lambda: BoostedExpmKernelRegressor(
            augment=lambda image: (image + torch.fliplr(image)) / 2,
            features=small_features(),
            flow_time=1,
            max_iter=1,
            random_state=0,
        ),
    ],
)
def test_missing_pixels_are_read_as_the_channels_mean(digits, rng, make):
    images, labels = digits[0][:60].astype(np.int16), digits[1][:60]
    mask = rng.random(images.shape) < 0.02
    masked = np.ma.masked_equal(np.where(mask, -9999, images), -9999)
    imputed = np.where(mask, masked.mean(axis=(0, 1, 2)), images)
    expected = outputs(make().fit(imputed, labels), imputed)
    results = [
        outputs(make().fit(form, labels), form)
        for form in (masked, list(masked), np.where(mask, np.nan, images).astype(np.float32))
    ]
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])
    # Imputed pixels count towards the variance only where the user has filled them in.
    assert relative_error(results[0], expected) < 0.03
    assert (masked.data[mask] == -9999).all()


@every_estimator()
def test_pixels_may_go_missing_only_in_predict(digits, make):
    images = digits[0][:60].astype(float)
    model, new = make().fit(images, digits[1][:60]), np.ma.array(images[:5], copy=True)
    new[:, :2] = np.ma.masked
    images[:5, :2] = images.mean(axis=(0, 1, 2))
    assert_allclose(outputs(model, new), outputs(model, images[:5]), atol=1e-5)


def test_flat_rows_may_be_masked_once_they_are_declared_images(digits):
    masked = np.ma.masked_equal(digits[0], 45)
    with pytest.raises(ValueError, match=r"masked values.*image_shape"):
        small_features().fit(flatten(masked))
    flat, whole = (
        BoostedExpmKernelRegressor(features=small_features(image_shape=shape), flow_time=1)
        for shape in ((8, 8, 3), None)
    )
    assert_array_equal(
        flat.fit(flatten(masked), digits[1]).predict(flatten(masked)),
        whole.fit(masked, digits[1]).predict(masked),
    )


@every_estimator()
def test_an_image_without_any_pixel_is_named(digits, make):
    images = digits[0][:30].astype(float)
    images[11] = np.nan
    with pytest.warns(UserWarning, match="Every pixel of image 11 "):
        make().fit(images, digits[1][:30])


@pytest.mark.parametrize("cls", [BoostedExpmKernelClassifier, BoostedExpmKernelRegressor])
def test_masked_targets_and_groups_are_refused(digits, cls):
    masked = np.ma.masked_equal(digits[1], 3)
    with pytest.raises(ValueError, match="y is masked for sample 3"):
        cls().fit(digits[0], masked)
    with pytest.raises(ValueError, match="groups is masked for sample 3"):
        cls().fit(*digits, groups=masked)


OTHER_UNITS = {
    "0 to 1": lambda images: images / 255,
    "16 bits": lambda images: images.astype(np.uint16) * 257,
    "one band": lambda images: images * [1, 1e-3, 1],
    "an offset": lambda images: images - 5000.0,
}


@every_estimator()
@pytest.mark.parametrize("change", OTHER_UNITS.values(), ids=OTHER_UNITS)
def test_another_unit_is_noticed(digits, make, change):
    model = make().fit(digits[0][:60], digits[1][:60])
    for rows in (slice(100, 101), slice(100, 140)):
        with pytest.warns(UserWarning, match="another unit|far outside") as caught:
            outputs(model, change(digits[0][rows]))
        assert re.search("another unit.*Scale X as it was in fit", str(caught[0].message))


@pytest.mark.parametrize(
    ("whitening", "factor", "name"),
    [
        (ZCATransformer(), 255, "ZCATransformer"),
        (ZCATransformer(1e-6, method="global"), 1, "MyrtleRandomFeatures"),
    ],
)
def test_a_single_step_warns_of_the_unit(digits, whitening, factor, name):
    images = digits[0] / 255
    model = BoostedExpmKernelClassifier(preprocess=whitening, features=small_features())
    model.fit(images[:20], digits[1][:20])
    with pytest.warns(UserWarning, match="another unit|far outside") as caught:
        model.predict(factor * images[20:40])
    messages = " ".join(str(at.message) for at in caught)
    assert re.findall(r"the images that (\w+)", messages) == [name]


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (IMAGES / 16, IMAGES),
        (IMAGES / 16, IMAGES / 8 - 1),
        (IMAGES / 8 - 1, IMAGES / 16),
        (IMAGES, IMAGES / 16),
        (IMAGES / 16, (IMAGES - IMAGES.mean()) / IMAGES.std() * 2),
        ((IMAGES * 4095).astype(np.uint16), (IMAGES * 15).astype(np.uint8)),
        (255 * (IMAGES > 8).astype(np.uint8), 1.0 * (IMAGES > 8)),
    ],
)
def test_smaller_changes_of_unit_are_noticed_in_a_batch(fitted, new):
    with pytest.warns(UserWarning, match="another unit"):
        ZCATransformer().fit(fitted).transform(new)


def test_one_image_with_fill_values_among_many_is_named():
    new = IMAGES.copy()
    new[123, :2] = -9999
    with pytest.warns(UserWarning, match="Image 123 .*mask any fill values"):
        ZCATransformer().fit(IMAGES).transform(new)


def test_noise_that_takes_dark_pixels_below_zero_raises_no_alarm(rng):
    zca = ZCATransformer().fit(IMAGES)
    assert np.isfinite(zca.transform(IMAGES + rng.normal(0, 2.5, IMAGES.shape))).all()


@pytest.mark.parametrize("unit", [1, 1 / 255])
def test_dark_bright_and_ordinary_images_raise_no_alarm(digits, unit):
    images = digits[0]
    zca = ZCATransformer().fit(images[:100] if unit == 1 else images[:100] * unit)
    hot = images.astype(float)
    hot[:, 3, 3] = 1e9
    red = images * np.uint8([1, 0, 0])
    for kind in (images, images // 8, images // 100, 0 * images, images | 255, 255 - images, red):
        for batch in (kind[100:], *kind[100:130, None]):
            assert np.isfinite(zca.transform(batch if unit == 1 else batch * unit)).all()
    assert np.isfinite(zca.transform(hot[:1] * unit)).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda: MyrtleKernel()(IMAGES[0], IMAGES[1]),
        lambda: MyrtleKernel((1,))(np.ones((32, 32, 3)), np.ones((32, 32, 3))),
        *(
            lambda make=make, shape=shape: make().fit_transform(np.ones(shape))
            for make in (ZCATransformer, small_features, lambda: MyrtleKernel((1,)))
            for shape in [(32, 32, 3), (3, 16, 16), (24, 32, 4), (32, 32, 13), (8, 8)]
        ),
        lambda: ZCATransformer().fit(np.kron(IMAGES[0, ..., None], np.ones((3, 8, 3)))),
        lambda: ZCATransformer().fit(np.kron(IMAGES[0], np.ones((6, 8)))),
    ],
)
def test_one_image_in_place_of_a_set_is_reported(use):
    with pytest.warns(UserWarning, match=r"one image might.*image\[None\]"):
        use()
