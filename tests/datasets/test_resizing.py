import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_images


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (9, 20), (20, 21), (19, 5), (45, 31)])
@pytest.mark.parametrize("crop", [False, True])
def test_floats_have_the_kernel_and_geometry_of_photos(tiff, load, rng, size, crop):
    values = rng.normal(size=(20, 24)).astype(np.float32)
    expected = np.asarray(
        (ImageOps.fit if crop else Image.Image.resize)(Image.fromarray(values), size[::-1])
    )
    assert_allclose(load(tiff(values), size, raw=True, crop=crop)[..., 0], expected, atol=1e-5)


def test_a_crop_alone_keeps_the_stored_numbers(tiff, load, rng):
    values = np.where(rng.random((20, 24)) < 0.2, np.nan, rng.random((20, 24)))
    assert_array_equal(load(tiff(values), 20, raw=True, crop=True)[..., 0], values[:, 2:22])


def test_resizing_keeps_the_precision_of_float64(tiff, load, rng):
    values = rng.random((20, 24))
    faint = load(tiff(1 + 1e-9 * values), 7, raw=True)
    assert_allclose((faint - 1) * 1e9, load(tiff(values), 7, raw=True), atol=1e-5)


def test_a_fourth_band_leaves_the_others_as_in_a_photo(tiff, save, load, deep):
    values = deep[..., :4].astype(np.uint8)
    photo, infrared = (load(save("1.png", part), 7) for part in (values[..., :3], values[..., 3]))
    four = load(tiff(values, photometric="rgb"), 7)
    assert_array_equal(four, np.dstack([photo, infrared]), strict=True)


def test_a_scratch_at_the_end_of_a_strip_is_kept(save, rng):
    strips, labels = rng.normal(100, 10, (80, 32, 96)), np.arange(80) % 2
    strips[1::2, 4:28, 5:7] += 80
    files = [save(f"{at:02}.png", strip.astype(np.uint8)) for at, strip in enumerate(strips)]
    images = load_images(files, 32).images
    model = ConvKernelClassifier(effort=0.05, random_state=0).fit(images[:40], labels[:40])
    assert model.score(images[40:], labels[40:]) > 0.9
