import os
from pathlib import Path

import numpy as np
import pytest

from sklearn_convkernel.datasets import load_image_folder

needs_posix = pytest.mark.skipif(os.name != "posix", reason="makes links and pipes")


def levels(data):
    return data.images[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("n_jobs", [None, 1, 3, -1])
def test_order_is_by_code_point_whatever_the_system_lists(root, save, monkeypatch, n_jobs):
    names = ["Z/1.png", "a/10.png", "a/2.png", "a/B.png", "a/a/b/c.png", "a/a.png", "猫/ねこ.png"]
    files = [str(save(name, level)) for level, name in enumerate(names)]
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: sorted(iterdir(folder), reverse=True))
    monkeypatch.chdir(root.parent)
    data = load_image_folder(root.name, 2, n_jobs=n_jobs)
    assert data.target_names.tolist() == ["Z", "a", "猫"]
    assert data.target.tolist() == [0, 1, 1, 1, 1, 1, 2]
    assert data.filenames.tolist() == files
    assert levels(data) == list(range(7))
    assert data.skipped == {}


def test_threads_keep_the_order_of_many_files(root, save):
    for level in range(150):
        save(f"a/{level:03}.bmp", level)
    assert levels(load_image_folder(root, 1, n_jobs=2)) == list(range(150))


@pytest.mark.parametrize("accented", ["\u00e9", "e\u0301"])
def test_decomposed_names_sort_and_match_as_composed_ones(root, save, accented):
    for level, name in enumerate(["f/f.png", f"f/{accented}.png", f"{accented}/1.png"]):
        save(name, level)
    data = load_image_folder(root, 2)
    assert data.target_names.tolist() == ["f", "\u00e9"]
    assert levels(data) == [0, 1, 2]
    assert all(map(os.path.exists, data.filenames))
    assert load_image_folder(root, 2, target_names=["e\u0301", "f"]).target.tolist() == [0, 1, 1]


def test_litter_is_ignored(root, save):
    save("a/1.png", 7)
    for folder in ("", "a/"):
        for name in (".DS_Store", "._1.png", "Thumbs.db", "desktop.ini", "README", "boxes.TXT"):
            save(folder + name, b"litter")
        for name in ("__MACOSX/a/1.png", ".ipynb_checkpoints/1.png", "@eaDir/1.png"):
            save(folder + name)
    save("Makefile", b"all:")
    data = load_image_folder(root, 2)
    assert (data.target_names.tolist(), levels(data), data.skipped) == (["a"], [7], {})


def test_sidecars_are_passed_over(root, save):
    save("a/a.tif", 7)
    for folder in ("", "a/"):
        for suffix in ("tif.ovr", "tif.msk", "tif.msk.ovr"):
            save(f"{folder}a.{suffix}", 255, format="TIFF")
        for suffix in ("tif.aux.xml", "TFW", "pgw", "jgw", "wld", "prj", "geojson", "hdr", "shp"):
            save(f"{folder}a.{suffix}", b"ENVI")
    data = load_image_folder(root, 2)
    assert (levels(data), data.skipped) == ([7], {})
    save("a/picture.hdr", b"#?RADIANCE")
    with pytest.raises(ValueError, match=r"picture\.hdr"):
        load_image_folder(root, 2)


@needs_posix
def test_links_are_followed_but_not_upwards(root, save):
    save("../elsewhere/1.png", 2)
    os.mkfifo(save("a/1.png", 1).with_name("pipe"))
    (root / "b").symlink_to(root.parent / "elsewhere")
    for name, target in [("self", root / "a"), ("root", root), ("above", root.parent)]:
        (root / "a" / name).symlink_to(target)
    assert levels(load_image_folder(root, 2)) == [1, 2]


@needs_posix
def test_dangling_links_are_reported(root, save):
    save("a/1.png").with_name("2.png").symlink_to("gone")
    with pytest.raises(ValueError, match=r"2\.png: No such file"):
        load_image_folder(root, 2)
    (root / "b").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="may be classes: 'b'"):
        load_image_folder(root, 2)


def test_validation_keeps_the_numbers_of_training(root, save):
    for name in ("train/ant", "train/bee", "train/cat", "val/cat"):
        save(f"{name}/1.png")
    (root / "val/bee").mkdir()
    train = load_image_folder(root / "train", 2)
    val = load_image_folder(root / "val", 2, target_names=train.target_names)
    assert val.target.tolist() == [2]
    assert val.target_names.tolist() == ["ant", "bee", "cat"]
    with pytest.raises(ValueError, match="target_names lacks: 'ant', 'bee'"):
        load_image_folder(root / "train", 2, target_names=["cat"])


def test_splits_are_not_taken_for_classes_unless_named(root, save):
    save("train/cat/1.png")
    save("val/cat/1.png")
    with pytest.raises(ValueError, match=r"splits .* 'train', 'val'\. Pass one of them"):
        load_image_folder(root, 2)
    assert load_image_folder(root, 2, target_names=["val", "train"]).target.tolist() == [0, 1]


def test_train_can_be_a_class(root, save):
    save("train/steam/1.png")
    save("bus/1.png")
    assert load_image_folder(root, 2).target_names.tolist() == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no class folders"),
        (["__MACOSX/1.png"], "has no class folders"),
        (["unzipped/a/1.png", "unzipped/b/1.png"], "only the folder 'unzipped'"),
        (["1.JPG"], r"loose .* '1\.JPG'"),
        (["a/1.png", "1.heic"], r"loose .* '1\.heic'"),
        ([f"{index}.png" for index in range(8)], r"'4\.png' and 3 more"),
        (["a/notes.txt"], "class folders .* hold no images"),
        (["a/1.png", "b/.DS_Store", "c/d/notes.txt"], "hold no images: 'b', 'c'"),
    ],
)
def test_bad_layouts(root, save, names, message):
    for name in names:
        save(name, b"")
    with pytest.raises(ValueError, match=message):
        load_image_folder(root, 2)


def test_path_must_be_a_folder(root, save):
    with pytest.raises(FileNotFoundError, match=r"no folder .*typo"):
        load_image_folder(root / "typo", 2)
    with pytest.raises(NotADirectoryError, match="unpack"):
        load_image_folder(save("photos.zip", b""), 2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("path", [None]),
        ("size", [0, 2.5, True, None, "32", (2,), (2, 0), (2, 2, 3, 1)]),
        ("target_names", ["a", {"a"}, [], ["a", "a"], np.arange(2), 2]),
        ("memmap_path", [True, "photo.jpg"]),
        ("raw", ["no"]),
        ("keep_grey", [None]),
        ("skip_broken", ["no"]),
        ("n_jobs", [0, 1.5, "all"]),
        ("verbose", ["loud"]),
    ],
)
def test_bad_parameters(root, name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must"):
            load_image_folder(**{"path": root, "size": 2, name: value})
