import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_image_folder, load_images

STEPS = np.arange(480).reshape(20, 24, 1)


def test_every_depth_shares_one_scale(root, save):
    grey = (STEPS[..., 0] // 2).astype(np.uint8)
    deep = grey.astype(np.uint16) * 257
    save("a/8.png", grey)
    for name in ("16.png", "16.tif", "16.pgm", "16.jp2"):
        save(f"a/{name}", deep)
    save("a/big_endian.tif", deep.astype(">u2"))
    save("a/32.tif", deep.astype(np.int32))
    for name in ("float.tif", "float.pfm"):
        save(f"a/{name}", grey / np.float32(255))
    images = load_image_folder(root, grey.shape).images
    assert images.dtype == np.float32
    assert_allclose(images, np.tile(grey[..., None], (9, 1, 1, 3)), rtol=1e-7)


@pytest.mark.parametrize(
    ("values", "unit", "dtype"),
    [
        ((STEPS // 2).astype("uint16"), 1 / 257, "float32"),
        ((29995 + STEPS % 11).astype("uint16"), 1 / 257, "float32"),
        ((STEPS % 256 - 128).astype("int8"), 1, "float32"),
        ((STEPS - 240).astype("int16"), 1 / 257, "float32"),
        ((1000 * STEPS - 70000).astype("int32"), 1 / 257, "float32"),
        ((2**30 + STEPS).astype("int32"), 1 / 257, "float64"),
        ((2**40 + STEPS).astype("uint64"), 1 / 257, "float64"),
        (STEPS.astype("float16"), 255, "float32"),
        ((STEPS / 480_000).astype("float32"), 255, "float32"),
        ((STEPS - 240).astype("float32"), 255, "float32"),
        (STEPS / 16, 255, "float32"),
        (1 + STEPS * 1e-12, 255, "float64"),
    ],
)
def test_every_level_is_kept(tiff, load, values, unit, dtype):
    file = tiff(values[..., 0])
    scaled = load(file)
    assert scaled.dtype == dtype
    assert_allclose(scaled, values.astype(float) * unit, rtol=2 * np.finfo(dtype).eps)
    assert len(np.unique(scaled)) == len(np.unique(values))
    assert_array_equal(load(file, raw=True), values.astype(dtype), strict=True)


def test_scaling_does_not_overflow(tiff, load):
    file = tiff(np.full((20, 24), 3e38, np.float32))
    assert_allclose(load(file, 7), 255 * 3e38, rtol=1e-7)
    assert load(file, raw=True).dtype == np.float32


def test_faint_files_are_learned_as_well_as_their_arrays(save):
    images, labels = (load_digits()[field][:800] for field in ("images", "target"))
    files = [save(f"{i}.png", (30000 + image).astype(np.uint16)) for i, image in enumerate(images)]
    loaded = load_images(files, 8, keep_grey=True).images
    expected, predicted = (
        SVC().fit(X[::2], labels[::2]).predict(X[1::2])
        for X in (images.reshape(800, -1), loaded.reshape(800, -1))
    )
    assert_array_equal(predicted, expected)
    assert np.mean(predicted == labels[1::2]) > 0.9


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((STEPS // 2).astype("uint8"), 255 - STEPS // 2),
        (STEPS.astype("uint16"), (65535 - STEPS) / 257),
        ((STEPS - 240).astype("int16"), 255 - (STEPS - 240) / 257),
        ((STEPS / 2**40).astype("float32"), 255 - 255 * STEPS / 2**40),
        (STEPS > 100, 255 * (STEPS <= 100)),
    ],
)
def test_min_is_white_keeps_the_order_of_brightness(tiff, load, values, expected):
    file = tiff(values[..., 0], photometric="miniswhite")
    assert_allclose(load(file), expected, rtol=1e-7)
    assert len(np.unique(load(file))) == len(np.unique(values))
    assert_array_equal(load(file, raw=True), values)


@pytest.mark.parametrize("n_bands", [1, 2, 3, 4])
def test_sixteen_bit_png(save, load, deep, n_bands):
    stored = deep[..., :n_bands].copy()
    file = save("1.png", imagecodecs.png_encode(stored))
    assert_array_equal(load(file, raw=True), stored)
    expected = stored / 257
    if n_bands in (2, 4):
        opacity = stored[..., -1:] / 65535
        expected = opacity * expected[..., :-1] + (1 - opacity) * 255
    assert_allclose(load(file), expected, rtol=1e-7)


def test_a_deep_png_is_turned_and_its_colour_key_shows_white(save, load):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = save("1.png", np.rot90(STEPS[..., 0].astype(np.uint16)), transparency=10, exif=exif)
    assert_allclose(load(file), np.where(STEPS == 10, 255, STEPS / 257), rtol=1e-7)
    assert_array_equal(load(file, raw=True), STEPS)


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize(("n_bands", "bits"), [(1, 12), (3, 16), (4, 8), (2, 8), (13, 16)])
def test_jpeg2000(save, load, deep, container, n_bands, bits):
    stored = (deep[..., :n_bands] >> (16 - bits)).astype("uint8" if bits == 8 else "uint16")
    options = {"codecformat": container, "bitspersample": bits, "reversible": True, "planar": False}
    file = save("1.jp2", imagecodecs.jpeg2k_encode(stored, **options))
    assert_array_equal(load(file, raw=True), stored)
    assert_allclose(load(file), stored * (2 ** (16 - bits) / 257 if bits > 8 else 1), rtol=1e-7)


@pytest.mark.parametrize("bits", [8, 10, 12])
def test_avif(save, load, deep, bits):
    stored = (deep[..., :3] >> (16 - bits)).astype("uint8" if bits == 8 else "uint16")
    file = save("1.avif", imagecodecs.avif_encode(stored, 100, bitspersample=bits, speed=10))
    assert_allclose(load(file), stored / (2**bits - 1) * 255, rtol=1e-7)


@pytest.mark.parametrize(("kind", "n_bands"), [(2, 1), (3, 3), (5, 1), (6, 3)])
@pytest.mark.parametrize("full_scale", [4095, 65535])
def test_deep_netpbm(save, load, deep, kind, n_bands, full_scale):
    stored = deep[..., :n_bands] % full_scale
    body = stored.astype(">u2").tobytes() if kind > 3 else " ".join(map(str, stored.flat)).encode()
    content = f"P{kind}\n# 1 comment\n24 20\n{full_scale}\n".encode() + body
    assert_array_equal(load(save("1.pnm", content), raw=True), stored)
    assert_allclose(load(save("1.pnm", content)), stored / full_scale * 255, rtol=1e-7)
    with pytest.raises(ValueError, match="truncated"):
        load(save("1.pnm", content[:-20]))


@pytest.mark.parametrize(
    "store",
    [
        lambda levels: (15 * levels).astype("u2"),
        lambda levels: (29_995 + levels // 2).astype("u2"),
        lambda levels: (levels / 16_000).astype("f4"),
    ],
    ids=["0 to 240", "30000 +- 5", "floats to 0.001"],
)
def test_files_that_use_little_of_their_range_give_a_good_model(tmp_path, store):
    digits = load_digits()
    for number, image in enumerate(digits.images[:600]):
        tifffile.imwrite(tmp_path / f"{number:03}.tif", store(image))
    images, labels = load_images(tmp_path, 8).images, digits.target[:600]
    model = ConvKernelClassifier(effort=0.5, random_state=0).fit(images[::2], labels[::2])
    assert model.score(images[1::2], labels[1::2]) >= 0.96
