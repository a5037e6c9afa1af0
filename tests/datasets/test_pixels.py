import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from sklearn_convkernel.datasets import load_image_folder, load_images

GREY = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)
COLOUR = np.dstack([GREY, 255 - GREY, GREY // 2])
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def assert_all_equal(root, expected, atol=0, **options):
    data = load_image_folder(root, expected.shape[:2], **options)
    assert data.images.dtype == np.uint8
    assert len(data.images) == len(list(root.glob("*/*")))
    expected = np.broadcast_to(np.atleast_3d(expected), data.images.shape[1:])
    for image, name in zip(data.images, data.filenames, strict=True):
        assert_allclose(image.astype(int), expected, atol=atol, rtol=0, err_msg=name)


def test_every_format_and_colour_mode_gives_the_same_pixels(root, save):
    for name in ("rgb.png", "rgb.TIFF", "rgb.Bmp", "palette.gif", "rgb.webp"):
        save(f"a/{name}", COLOUR, lossless=True)
    for name in ("misnamed.jpg", "no_suffix", "odd.png_large"):
        save(f"a/{name}", COLOUR, format="PNG")
    save("a/palette.png", Image.fromarray(COLOUR).quantize(method=Image.Quantize.MEDIANCUT))
    save("a/opaque.png", Image.fromarray(COLOUR).convert("RGBA"))
    save("a/cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"))
    save("a/animated.gif", COLOUR, save_all=True, append_images=[Image.fromarray(255 - COLOUR)])
    assert_all_equal(root, COLOUR)


def test_jpeg_in_rgb_and_cmyk(root, save):
    for mode in ("RGB", "CMYK"):
        save(f"a/{mode}.JPG", Image.fromarray(COLOUR).convert(mode), quality=100, subsampling=0)
    assert_all_equal(root, COLOUR, atol=3)


def test_one_bit_images(root, save):
    save("a/1.png", GREY > 100)
    assert_all_equal(root, 255 * (GREY > 100))


def test_every_kind_of_transparency_shows_white(root, save):
    hidden = GREY == 10
    alpha = np.where(hidden, 0, 255).astype(np.uint8)
    palette = Image.fromarray(GREY).convert("P")
    for name in ("rgba.png", "rgba.webp"):
        save(f"a/{name}", np.dstack([GREY, GREY, GREY, alpha]), lossless=True)
    save("a/la.png", np.dstack([GREY, alpha]))
    save("a/grey_key.png", GREY, transparency=10)
    save("a/rgb_key.png", np.dstack([GREY] * 3), transparency=(10, 10, 10))
    save("a/palette.gif", palette, transparency=10)
    save("a/palette.png", palette, transparency=bytes([255] * 10 + [0, 128]))
    assert_all_equal(root, np.where(hidden, 255, GREY))


def test_partial_transparency_blends(root, save):
    save("a/1.png", Image.new("RGBA", (4, 4), (255, 0, 0, 51)))
    assert_all_equal(root, np.full((4, 4, 3), (255, 204, 204)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientations(root, save, suffix):
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options = {"quality": 100} if suffix == "jpg" else {"lossless": True}
        save(f"a/{orientation}.{suffix}", store(GREY), exif=exif, **options)
    assert_all_equal(root, GREY, atol=2 * (suffix == "jpg"))


def test_malformed_exif_does_not_lose_a_photo(root, save):
    def upside_down_with(*entry):
        entries = struct.pack("<HHII", 274, 3, 1, 3) + struct.pack("<HHII", *entry)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)

    save("a/garbage.png", GREY, exif=b"Exif\0\0no TIFF header")
    save("a/text_for_a_number.png", STORED[3](GREY), exif=upside_down_with(282, 2, 4, 65))
    save("a/value_past_the_end.png", STORED[3](GREY), exif=upside_down_with(282, 5, 1, 9999))
    assert_all_equal(root, GREY)


def test_the_centre_is_cropped(root, save):
    save("a/wide.png", np.pad(GREY, ((0, 0), (5, 5))))
    save("a/tall.png", np.pad(GREY, ((3, 3), (0, 0))))
    assert_all_equal(root, GREY, crop=True)


def test_mixed_sizes_are_scaled_without_distortion(root, save):
    def ramps(height, width):
        rows, columns = np.indices((height, width)) + 0.5
        offsets = np.dstack([rows - height / 2, columns - width / 2, 0 * rows])
        return np.rint(128 + 160 * offsets / min(height, width)).clip(0, 255).astype(np.uint8)

    for height, width in [(12, 12), (30, 45), (200, 90), (640, 800), (601, 803)]:
        save(f"a/{height}.jpg", ramps(height, width), quality=100, subsampling=0)
    assert_all_equal(root, ramps(16, 16), atol=4, crop=True)


def test_fine_detail_is_averaged_and_not_aliased(root, save):
    save("a/checks.png", np.indices((60, 60)).sum(axis=0) % 2 == 0)
    assert_all_equal(root, np.full((4, 4), 128), atol=1)


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        *((mode, "a.png", {}) for mode in ("1", "L", "P", "RGB")),
        *((mode, name, {}) for mode in ("L", "RGB") for name in ("a.jpg", "a.jp2", "a.ppm")),
        *((mode, "a.tif", {}) for mode in ("1", "L", "P", "RGB", "CMYK")),
        *((mode, "a.tif", {"compression": "jpeg"}) for mode in ("L", "RGB", "YCbCr")),
        *((mode, "a.tif", {"compression": "tiff_lzw"}) for mode in ("RGB", "YCbCr")),
        ("1", "a.tif", {"compression": "group4"}),
    ],
)
def test_photos_are_bit_for_bit_what_pillow_makes_of_them(save, rng, mode, name, options):
    noise = Image.fromarray(rng.integers(256, size=(37, 50, 3), dtype=np.uint8))
    file = save(name, noise.convert(mode), **options)
    with Image.open(file) as image:
        expected = np.asarray(image.convert("RGB").resize((12, 16)))
        cropped = np.asarray(ImageOps.fit(image.convert("RGB"), (12, 16)))
    assert_array_equal(load_images(file, (16, 12), crop=True).images[0], cropped, strict=True)
    assert_array_equal(load_images(file, (16, 12)).images[0], expected, strict=True)


def test_grey_can_stay_one_channel(root, save):
    for name in ("1.png", "1.tif", "1.gif", "1.pgm"):
        save(f"a/{name}", GREY)
    save("a/alpha.png", Image.fromarray(GREY).convert("LA"))
    save("a/palette.tif", Image.fromarray(GREY).convert("P"))
    images = load_image_folder(root, GREY.shape, keep_grey=True).images
    assert_array_equal(images, np.tile(GREY[..., None], (6, 1, 1, 1)), strict=True)
    assert load_images(save("colour.png", COLOUR), 4, keep_grey=True).images.shape == (1, 4, 4, 3)


def test_raw_photos_keep_alpha_as_a_band(save):
    stored = np.dstack([COLOUR, GREY])
    images = load_images(save("1.png", stored), GREY.shape, raw=True).images
    assert_array_equal(images[0], stored, strict=True)
    bits = load_images(save("2.png", GREY > 100), GREY.shape, raw=True, keep_grey=True).images
    assert_array_equal(bits[0, ..., 0], GREY > 100)


def test_raw_gives_a_palettes_indices_and_levels_of_four_bits(save, load):
    indices = Image.fromarray(GREY // 16)
    indices.putpalette(COLOUR.tobytes())
    file = save("1.png", indices, transparency=3)
    assert_array_equal(load(file, GREY.shape, raw=True)[..., 0], GREY // 16)

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 4, 0, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"\0\x3f")) + chunk(b"IEND", b"")
    file = save("2.png", b"\x89PNG\r\n\x1a\n" + header + body)
    assert load(file, (1, 2), raw=True).ravel().tolist() == [3, 15]
    assert load(file, (1, 2)).ravel().tolist() == [51, 255]
