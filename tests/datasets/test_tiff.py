import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from .test_pixels import STORED

GREY = {"photometric": "minisblack"}


def planes(values):
    return np.moveaxis(values, 2, 0)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("n_bands", [2, 3, 4, 5, 13])
def test_every_band_in_every_layout(tiff, load, deep, n_bands, dtype):
    stored = deep[..., :n_bands].astype(dtype)
    expected = stored * {"uint8": 1, "uint16": 1 / 257, "float32": 255}[dtype]
    layouts = [
        (stored, {"planarconfig": "contig", **GREY}),
        (planes(stored), {"planarconfig": "separate", **GREY}),
        (planes(stored), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (planes(stored), {"ome": True, "metadata": {"axes": "CYX"}, **GREY}),
        (planes(stored), {"metadata": None, **GREY}),
        (planes(stored), {"truncate": True, **GREY}),
        (planes(stored), GREY),
        (stored, GREY),
    ]
    if n_bands in (3, 4):
        layouts.append((stored, {"photometric": "rgb"}))
        layouts.append((planes(stored), {"photometric": "rgb", "planarconfig": "separate"}))
    for values, options in layouts:
        pixels = load(tiff(values, **options))
        assert pixels.dtype == ("uint8" if dtype == "uint8" else "float32")
        assert_allclose(pixels, expected, rtol=1e-7, err_msg=str(options))


@pytest.mark.parametrize(
    ("shape", "n_bands"),
    [
        *(((64, 64, 13), 13), ((100, 20, 13), 13), ((32, 32, 200), 200)),
        *(((13, 64, 64), 13), ((13, 16, 256), 13)),
    ],
)
def test_the_band_axis_of_an_unlabelled_array(tiff, load, shape, n_bands):
    assert load(tiff(np.zeros(shape, np.uint16)), 2).shape == (2, 2, n_bands)


@pytest.mark.parametrize("shape", [(100, 150, 103), (90, 80, 30), (20, 20, 20)])
def test_a_cube_that_does_not_name_its_axes_is_not_guessed(tiff, load, shape):
    with pytest.raises(ValueError, match=f"{shape[0]} bands of .* or {shape[2]} of .*'axes'"):
        load(tiff(np.zeros(shape, np.uint8)), 2)


def test_pages_of_unlike_compressions_keep_their_order(tiff, load, deep):
    for index, band in enumerate(planes(deep)[:4]):
        file = tiff(band, append=True, metadata=None, compression=[None, "lzw"][index % 2])
    assert_array_equal(load(file, raw=True), deep[..., :4])


def test_an_ome_thumbnail_is_passed_over_and_several_wells_are_refused(root, load, deep):
    for name in ("thumbnail", "well 2"):
        with tifffile.TiffWriter(root / f"{name}.tif", ome=True) as writer:
            writer.write(planes(deep), subifds=1, metadata={"axes": "CYX"})
            writer.write(planes(deep)[:, ::2, ::2], subfiletype=1)
            writer.write(np.zeros((5, 6, 3), np.uint8), metadata={"Name": name})
    assert_array_equal(load(root / "thumbnail.tif", raw=True), deep)
    with pytest.raises(ValueError, match="OME file of 2 series"):
        load(root / "well 2.tif")


def gdal_scaling(scale, offset):
    item = '<Item name="{0}" sample="{1}" role="{0}">{2}</Item>'
    items = (item.format("scale", at, scale) + item.format("offset", at, offset) for at in range(2))
    tag = 42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True
    return {"extratags": [tag], "planarconfig": "contig", **GREY}


def test_equal_reflectances_give_equal_arrays(tiff, load, deep):
    counts = deep[..., :2] % 10_000
    for scale, offset in [(1e-4, 0), (1e-4, -0.1), (5e-5, -0.1)]:
        stored = np.rint((counts / 1e4 - offset) / scale).astype(np.uint16)
        pixels = load(file := tiff(stored, **gdal_scaling(scale, offset)))
        assert pixels.dtype == np.float32
        assert_allclose(pixels, counts / 1e4 * 255, atol=1e-4)
        assert_array_equal(load(file, raw=True), stored)
    assert_allclose(load(tiff(counts + 1000, **gdal_scaling(1, -1000))), counts / 257, rtol=1e-6)


def test_a_mask_beside_the_file_or_as_a_geotiffs_alpha_marks_missing_pixels(tiff, load, deep):
    rgb, valid = deep[..., :3].astype(np.uint8), np.uint8(255) * (deep[..., 3] > 2**14)
    expected, geo = np.where(valid[..., None], rgb, np.nan), [(34735, "H", 4, (1, 1, 0, 0), True)]
    assert_array_equal(load(tiff(np.dstack([rgb, valid]), "2.tif", extratags=geo)), expected)
    assert load(tiff(np.dstack([rgb, rgb[..., 0] | 1]), "2.tif", extratags=geo)).shape[2] == 4
    tiff(valid, "1.tif.msk")
    assert_array_equal(load(tiff(rgb)), expected)


def test_odd_colour_tags_are_read_as_libtiff_does(tiff, load, deep):
    values = deep[..., :4].astype(np.uint8)
    inks = tiff(values, photometric="separated", extratags=[(332, "H", 1, 2, True)])
    assert_array_equal(load(inks), values)
    with tifffile.TiffFile(file := tiff(values[..., 0])) as plain:
        at = plain.pages.first.tags["PhotometricInterpretation"].offset
    # Tag 263 is about dithering.
    file.write_bytes((content := file.read_bytes())[:at] + b"\7\1" + content[at + 2 :])
    assert_array_equal(load(file), values[..., :1])
    # Two pixels of RGB565, written over three of 8 bits.
    with tifffile.TiffFile(file := tiff(np.zeros((1, 2, 3), np.uint8)), mode="r+") as rgb:
        rgb.pages.first.tags["BitsPerSample"].overwrite((5, 6, 5))
        rgb.pages.first.tags["StripByteCounts"].overwrite(4)
        rgb.filehandle.seek(rgb.pages.first.dataoffsets[0])
        rgb.filehandle.write(np.array([0x8410, 0xFFFF], "<u2").tobytes())
    assert_allclose(load(file, (1, 2))[0], [[131] * 3, [255] * 3], atol=2)


def test_pages_written_one_by_one_are_bands(tiff, load, deep):
    for band in planes(deep):
        file = tiff(band, append=True)
    assert_array_equal(load(file, raw=True), deep)


@pytest.mark.parametrize("metadata", [{}, None])
def test_unlike_pages_are_refused_and_not_dropped(tiff, load, deep, metadata):
    band = deep[..., 0]
    for index, other in enumerate([band[::2, ::2], band.astype(np.float32)]):
        for page in (band, other):
            file = tiff(page, f"{index}.tif", append=True, metadata=metadata)
        with pytest.raises(ValueError, match="pages differ in size or type"):
            load(file)


@pytest.mark.parametrize("subifds", [0, 1])
@pytest.mark.parametrize("metadata", [{}, None])
def test_overviews_are_passed_over(root, load, deep, subifds, metadata):
    options = {"planarconfig": "contig", "metadata": metadata, **GREY}
    with tifffile.TiffWriter(root / "1.tif") as writer:
        writer.write(deep, subifds=subifds, **options)
        writer.write(deep[::2, ::2], subfiletype=1, **options)
        writer.write(np.zeros((3, 7), np.uint8), subfiletype=1, metadata=metadata)
    assert_array_equal(load(root / "1.tif", raw=True), deep)


def test_an_ome_file_does_not_pull_in_its_siblings(tiff, load, deep):
    links = "".join(
        f'<TiffData FirstC="{c}"><UUID FileName="{c}.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    for c in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{c}"><Image><Pixels DimensionOrder="XYCZT" '
            f'SizeX="24" SizeY="20" SizeC="2" SizeZ="1" SizeT="1">{links}</Pixels></Image></OME>'
        )
        file = tiff(deep[..., c], f"{c}.tif", description=xml, metadata=None)
    assert_array_equal(load(file, raw=True), deep[..., 1:2])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "options",
    [
        *({"compression": name} for name in ("lzw", "deflate", "zstd", "packbits", "lzma")),
        {"compression": "deflate", "predictor": True},
        {"compression": "lzw", "predictor": True, "tile": (16, 16), "bigtiff": True},
    ],
    ids=str,
)
def test_compressions_and_byte_orders(tiff, load, deep, dtype, byteorder, options):
    stored = deep[..., :2].astype(dtype)
    file = tiff(stored, "misnamed.png", byteorder=byteorder, planarconfig="contig", **options)
    assert_array_equal(load(file, raw=True), stored)


def test_colour_encodings_become_rgb(tiff, load):
    colour = np.full((20, 24, 3), (200, 100, 50), np.uint8)
    assert_allclose(load(tiff(colour, compression="jpeg")), colour, atol=2)
    luma_and_chroma = np.full_like(colour, (124, 86, 182))
    file = tiff(luma_and_chroma, photometric="ycbcr", compression="lzw")
    assert_allclose(load(file), colour, atol=2)
    inks = np.dstack([255 - colour, 0 * colour[..., 0]]).astype(np.uint16) * 257
    assert_allclose(load(tiff(inks, photometric="separated")), colour, rtol=1e-6)
    assert_array_equal(load(tiff(inks, photometric="separated"), raw=True), inks)


def test_colours_that_cannot_be_converted_are_refused_unless_raw(tiff, load, deep):
    file = tiff(deep[..., :3], photometric="cielab")
    with pytest.raises(ValueError, match=r"CIELAB.* raw=True"):
        load(file)
    assert_array_equal(load(file, raw=True), deep[..., :3])


def test_palettes(tiff, load, deep, rng):
    indices = deep[..., 0].astype(np.uint8)
    colours = rng.integers(2**16, size=(3, 256), dtype=np.uint16)
    file = tiff(indices, colormap=colours, append=True)
    assert_array_equal(load(file), colours.T[indices] >> 8)
    assert_array_equal(load(file, raw=True)[..., 0], indices)
    assert load(tiff(indices, colormap=colours, append=True)).shape == (20, 24, 6)
    with pytest.raises(ValueError, match="one palette for all"):
        load(tiff(indices, colormap=colours[::-1], append=True))


def test_complex_values_are_two_bands(tiff, load, deep):
    file = tiff((deep[..., 0] + 1j * deep[..., 1]).astype(np.complex64))
    assert_array_equal(load(file), deep[..., :2] * 255.0)


@pytest.mark.parametrize("orientation", STORED)
def test_bands_and_their_gaps_are_turned_upright(tiff, load, deep, orientation):
    deep[2, 3, 4] = 0
    tags = [(274, "H", 1, orientation, True), (42113, "s", 0, "0", True)]
    file = tiff(STORED[orientation](deep), planarconfig="contig", extratags=tags)
    assert_array_equal(load(file, raw=True), np.where(deep == 0, np.nan, deep))
