import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sklearn_convkernel.datasets import load_image_folder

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
