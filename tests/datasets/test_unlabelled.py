import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sklearn_convkernel.datasets import load_image_folder, load_images


def test_a_folder_gives_the_pixels_that_it_gives_with_classes(root, save, rng):
    for name in ("a/1.jpg", "a/deeper/2.png", "b/1.png"):
        save(name, rng.integers(256, size=(20, 30, 3), dtype=np.uint8))
    save("a/notes.txt", b"no image")
    save("b/._1.png", b"litter")
    labelled, data = load_image_folder(root, (6, 8)), load_images(root, (6, 8))
    assert_array_equal(data.images, labelled.images)
    assert_array_equal(data.filenames, labelled.filenames)


@pytest.mark.parametrize("container", [list, iter, np.array, pd.Series])
def test_listed_files_keep_their_order_and_their_repeats(root, save, container):
    late, early = str(save("z.png", 1)), str(save("a.png", 2))
    save("folder/1.png", 3)
    data = load_images(container([late, str(root / "folder"), early, late]), 2)
    assert data.images[:, 0, 0, 0].tolist() == [1, 3, 2, 1]


def test_missing_and_broken_files_are_named_or_skipped(root, save):
    paths = [root / "absent.png", save("good.png", 7), save("half.png", b"\x89PNG")]
    with pytest.raises(ValueError, match=r"(?s)2 of the 3.*Check the paths.*absent.png.*half.png"):
        load_images(paths, 2)
    data = load_images(paths, 2, skip_broken=True, memmap_path=root / "images.npy")
    assert data.filenames.tolist() == [str(paths[1])]
    assert list(data.skipped) == [str(paths[0]), str(paths[2])]
    assert_array_equal(np.load(root / "images.npy"), np.full((1, 2, 2, 3), 7))


def test_a_name_may_begin_with_a_tilde(root, save, monkeypatch):
    save("~1.png", 7)
    monkeypatch.chdir(root)
    assert_array_equal(load_images("~1.png", 2).images, np.full((1, 2, 2, 3), 7))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "is empty"),
        (".", "holds no images"),
        ([None], "str or a path"),
        ([""], "not be blank"),
        (b"a.png", "got b'a.png'"),
        ("*.png", "Expand a pattern"),
    ],
)
def test_what_names_no_images_is_refused(root, monkeypatch, paths, message):
    monkeypatch.chdir(root)
    with pytest.raises(ValueError, match=message):
        load_images(paths, 2)
