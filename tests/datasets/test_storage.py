import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from sklearn_convkernel.datasets import load_image_folder, load_images
from sklearn_convkernel.datasets._storage import store_in_file


@pytest.fixture
def pixels(save, rng):
    pixels = rng.integers(256, size=(9, 5, 7, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        save(f"a/{index}.png", image)
    return pixels


@pytest.fixture
def earlier(tmp_path):
    """A user's file, alone in its folder."""
    (tmp_path / "out").mkdir()
    np.save(file := tmp_path / "out/images.npy", [42])
    return file


def assert_untouched(file):
    assert list(file.parent.iterdir()) == [file]
    assert np.load(file).tolist() == [42]


def test_a_memory_map_is_an_ordinary_npy_file_without_the_skipped(root, save, pixels, earlier):
    save("a/3_broken.png", b"")
    data = load_image_folder(root, (5, 7), memmap_path=earlier, skip_broken=True)
    assert isinstance(data.images, np.memmap)
    assert not data.images.flags.writeable
    assert_array_equal(data.images, pixels)
    assert list(earlier.parent.iterdir()) == [earlier]
    np.save(reference := earlier.with_name("reference.npy"), pixels)
    assert earlier.read_bytes() == reference.read_bytes()


def test_a_result_too_large_for_memory_goes_to_disk(root, pixels, tmp_path, free_memory):
    free_memory(pixels.nbytes - 1)
    with pytest.raises(MemoryError, match=r"9 images of 5x7 pixels .* memmap_path"):
        load_image_folder(root, (5, 7))
    data = load_image_folder(root, (5, 7), memmap_path=tmp_path / "new/folder/images.npy")
    assert_array_equal(data.images, pixels)


def test_a_result_too_large_for_the_disk(root, pixels, earlier, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="another disk"):
        load_image_folder(root, 4, memmap_path=earlier)
    assert_untouched(earlier)


def test_a_broken_image_leaves_the_earlier_file(root, save, pixels, earlier):
    save("a/broken.png", b"")
    with pytest.raises(ValueError, match=r"broken\.png"):
        load_image_folder(root, 4, memmap_path=earlier)
    assert_untouched(earlier)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interruption_is_not_skipped_and_leaves_all_as_it_was(
    root, pixels, earlier, monkeypatch, error
):
    def interrupt(*arguments):
        raise error

    monkeypatch.setattr(Image.Image, "resize", interrupt)
    filters = list(warnings.filters)
    with pytest.raises(error):
        load_image_folder(root, 4, memmap_path=earlier, skip_broken=True)
    assert_untouched(earlier)
    assert warnings.filters == filters


def test_what_a_killed_process_would_leave_does_not_open(tmp_path):
    def images():
        yield np.ones((200, 200, 3), np.uint8)
        (partial,) = tmp_path.iterdir()
        assert partial.stat().st_size > 120_000
        with pytest.raises(ValueError, match="pickle"):
            np.load(partial)

    assert store_in_file(images(), (1, 200, 200, 3), tmp_path / "images.npy").all()


def test_places_that_cannot_be_written(root, pixels, earlier):
    with pytest.raises(OSError, match=r"memmap_path=.* cannot be written"):
        load_image_folder(root, 4, memmap_path=earlier / "images.npy")
    (folder := root.with_name("folder.npy")).mkdir()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        load_image_folder(root, 4, memmap_path=folder)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_other_files_change_only_a_files_dtype(root, pixels, tiff, rng, earlier, on_disk, order):
    files = sorted(root.glob("a/*"))
    files.insert(4, tiff(np.arange(35, dtype=np.uint16).reshape(5, 7), "deep.tif", nodata="3"))
    files.insert(8, tiff(rng.random((9, 9, 3)), "double.tif", photometric="rgb"))
    alone = [load_images(file, (5, 7)).images[0] for file in files[::order]]
    images = load_images(files[::order], (5, 7), memmap_path=earlier if on_disk else None).images
    assert {image.dtype.name for image in alone} == {"uint8", "float32", "float64"}
    assert np.isnan(images).sum() == 3
    assert_array_equal(np.asarray(images), np.stack(alone), strict=True)


def test_bands_and_depth_count_towards_the_room_needed(
    root, pixels, tiff, earlier, free_memory, monkeypatch
):
    free_memory(2 * pixels.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=pixels.nbytes))
    late = [root / "a/0.png"] * 8 + [tiff(np.ones((5, 7), np.uint16))]
    many = [tiff(np.ones((5, 7, 9), np.uint8), "2.tif", planarconfig="contig")] * 9
    for files, kind in [(late, "3-band float32"), (many, "9-band uint8")]:
        with pytest.raises(MemoryError, match=kind):
            load_images(files, (5, 7))
        with pytest.raises(OSError, match=kind):
            load_images(files, (5, 7), memmap_path=earlier)
    with pytest.raises(ValueError, match="different numbers of bands"):
        load_images([late[0], many[0]], (5, 7), memmap_path=earlier)
    assert_untouched(earlier)
