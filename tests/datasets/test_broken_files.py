import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from sklearn_convkernel.datasets import load_image_folder, load_images

REASONS = {
    "bomb.png": "oversized",
    "cut.jpg": "truncated",
    "empty.png": "damaged",
    "large.png": "oversized",
    "phone.HEIC": "format that Pillow cannot read",
    "photo.unforeseen": "format that Pillow cannot read",
    "script.jpg": "format that Pillow cannot read",
}


@pytest.fixture
def damaged(root, save, rng, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    save("a/good.png", 1)
    save("b/good.png", 2)
    # Pillow warns above its limit, and raises above twice that.
    save("a/large.png", np.zeros((50, 50), np.uint8))
    save("a/bomb.png", np.zeros((99, 99), np.uint8))
    whole = save("a/cut.jpg", rng.integers(256, size=(40, 40), dtype=np.uint8)).read_bytes()
    save("a/cut.jpg", whole[:-200])
    save("a/empty.png", b"")
    save("b/phone.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    save("b/photo.unforeseen", b"pixels of the future")
    save("b/script.jpg", format="EPS")
    return root


def test_one_error_names_every_broken_file(damaged):
    with pytest.raises(ValueError, match=r"7 of the 9 files .* skip_broken=True") as caught:
        load_image_folder(damaged, 2)
    lines = str(caught.value).splitlines()[1:]
    for line, (name, reason) in zip(lines, REASONS.items(), strict=True):
        assert name in line
        assert reason in line


@pytest.mark.parametrize("action", ["error", "ignore", "always"])
def test_skipped_files_are_listed_whatever_the_warning_filters(damaged, action):
    with warnings.catch_warnings(record=True, action=action) as shown:
        data = load_image_folder(damaged, 2, skip_broken=True, n_jobs=2)
    assert not shown
    assert data.images[:, 0, 0, 0].tolist() == [1, 2]
    assert data.target.tolist() == [0, 1]
    assert data.filenames.tolist() == [str(damaged / name / "good.png") for name in "ab"]
    assert [Path(file).name for file in data.skipped] == list(REASONS)


def test_skipping_does_not_empty_a_class_in_silence(root, save):
    save("b/1.heic", b"")
    with pytest.raises(ValueError, match="1 of the 1 files"):
        load_image_folder(root, 2, skip_broken=True, target_names=["a", "b"])
    save("a/1.png")
    with pytest.raises(ValueError, match="classes have no images: 'b'"):
        load_image_folder(root, 2, skip_broken=True)
    data = load_image_folder(root, 2, skip_broken=True, target_names=["b", "a"])
    assert data.target.tolist() == [1]


def test_global_state_outlasts_overlapping_and_failing_calls(damaged):
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(load_image_folder, damaged, 2, n_jobs=2) for _ in range(8)]
    assert all("7 of the 9" in str(call.exception()) for call in calls)
    assert warnings.filters == filters
    assert Image.MAX_IMAGE_PIXELS == 2000
    assert not logging.getLogger("tifffile").filters


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("FITS", b"SIMPLE  =                    T".ljust(2880)),
        ("16-bit SGI", b"\x01\xda\x00\x02"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unread_formats_are_refused_by_name(save, name, content):
    with pytest.raises(ValueError, match=f"in {name} format.* pass the arrays"):
        load_images(save("scan", content), 2)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "jpeg"}])
@pytest.mark.parametrize("n_pages", [1, 5])
def test_a_truncated_tiff_is_not_read_in_part(tiff, save, rng, options, n_pages):
    whole = tiff(rng.integers(256, size=(n_pages, 40, 40), dtype=np.uint8), **options).read_bytes()
    for length in (8, 100, len(whole) // 2, len(whole) * 3 // 4):
        with pytest.raises(ValueError, match="1 of the 1 files"):
            load_images(save("cut.tif", whole[:length]), 40)


def test_oversized_tiffs_are_refused_by_their_header(tiff, deep, monkeypatch, free_memory):
    monkeypatch.setattr(tifffile.TiffPage, "asarray", lambda *_, **__: pytest.fail("decoded"))
    file = tiff(None, shape=(100, 100, 900), dtype="uint8", planarconfig="contig")
    free_memory(10**7)
    with pytest.raises(MemoryError, match=r"1\.tif.* 900 bands of 100x100 .* tiles"):
        load_images(file, 2, skip_broken=True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9999)
    with pytest.raises(ValueError, match=r"1\.tif: oversized"):
        load_images(file, 2)


@pytest.mark.parametrize("skip_broken", [False, True])
def test_one_error_names_the_files_with_other_bands(root, save, tiff, deep, skip_broken):
    for index in range(30):
        save(f"a/{index:02}.bmp", deep[..., :3].astype(np.uint8))
    tiff(deep, "a/10_all.tif", planarconfig="contig")
    tiff(deep[..., :4], "b/infrared.tif", photometric="rgb")
    with pytest.raises(ValueError, match="different numbers of bands") as caught:
        load_image_folder(root, 2, skip_broken=skip_broken)
    many, four, three = str(caught.value).splitlines()[1:]
    assert many == f"  13 bands in 1 file: {str(Path('a/10_all.tif'))!r}"
    assert four == f"  4 bands in 1 file: {str(Path('b/infrared.tif'))!r}"
    assert three.startswith("  3 bands in 30 files")
    assert three.endswith("09.bmp' and 20 more")


def test_the_error_stays_short_for_stacks_of_every_depth(tiff, deep):
    files = [tiff(deep[..., :n], f"{n}.tif", planarconfig="contig") for n in range(2, 14)]
    with pytest.raises(ValueError, match=r"2 other numbers of bands\n  13 bands"):
        load_images(files, 2)


def test_kept_grey_does_not_mix_with_colour(save):
    files = [save("grey.png"), save("colour.png", Image.new("RGB", (4, 4)))]
    with pytest.raises(ValueError, match=r"(?s)keep_grey=False.*grey\.png.*colour\.png"):
        load_images(files, 2, keep_grey=True)
