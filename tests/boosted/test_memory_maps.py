import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sklearn_convkernel import BoostedExpmKernelRegressor, MyrtleRandomFeatures, ZCATransformer
from sklearn_convkernel._pixels import channels
from sklearn_convkernel._runtime import lazy
from sklearn_convkernel.design import _plan
from sklearn_convkernel.myrtle.features import _features, _tiles
from sklearn_convkernel.training import _merging
from sklearn_convkernel.training._set import TrainingSet
from sklearn_convkernel.whitening import _zca
from tests.memory import needs_glibc, peak_growth


def as_memory_map(images, folder):
    np.save(folder / "images.npy", images)
    return np.load(folder / "images.npy", mmap_mode="r")


def set_part_bytes(monkeypatch, n_bytes):
    for module in (lazy, _plan, _tiles):
        monkeypatch.setattr(module, "PART_BYTES", n_bytes)


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_size": 40}, {"solver": "dual"}, {"augment": torch.fliplr}, {"kernel": "rbf"}],
    ids=lambda settings: "".join(settings),
)
@pytest.mark.parametrize("gram_is_kept", [False, True])
def test_a_memory_map_gives_the_model_of_an_array(
    digits, tmp_path, monkeypatch, keep, settings, gram_is_kept
):
    images, labels = digits[0][:100] / 255, digits[1][:100]
    features = MyrtleRandomFeatures(n_components=512, precision="float64")
    model = BoostedExpmKernelRegressor(
        preprocess=ZCATransformer(), features=features, max_iter=2, random_state=0, **settings
    )
    expected = model.fit(images, labels).predict(images)
    set_part_bytes(monkeypatch, 30 * images[0].nbytes)
    monkeypatch.setattr(_features, "_COLUMNS_PER_BLOCK", 256)
    if gram_is_kept:
        keep("gram")
    mapped = as_memory_map(images, tmp_path)
    assert_allclose(model.fit(mapped, labels).predict(mapped), expected, atol=1e-6)


@needs_glibc
def test_no_float_copy_of_a_memory_map_is_made(rng, tmp_path, monkeypatch):
    mapped = as_memory_map(rng.integers(0, 256, (12_000, 48, 48), np.uint8), tmp_path)
    set_part_bytes(monkeypatch, 2**19)
    monkeypatch.setattr(_zca, "TILE_VALUES", 2**16)
    monkeypatch.setattr(channels, "_SAMPLE_VALUES", 2**15)
    model = BoostedExpmKernelRegressor(
        preprocess=ZCATransformer(),
        features=MyrtleRandomFeatures((4,), n_components=8),
        batch_size=200,
        max_iter=1,
        solver="primal",
    )
    targets = rng.random(len(mapped))
    model.fit(mapped[:300], targets[:300])
    peak = peak_growth(lambda: model.fit(mapped, targets).predict(mapped))
    assert peak < 0.4 * 4 * mapped.size


def test_weights_do_not_bring_a_large_map_into_memory(digits, tmp_path, monkeypatch):
    np.save(tmp_path / "X.npy", digits[0])
    X, weights = np.load(tmp_path / "X.npy", mmap_mode="r"), 1.0 + np.arange(300) % 2
    monkeypatch.setattr(_merging, "PART_BYTES", X.nbytes - 1)
    data = TrainingSet(X, digits[1], weights, None, 5, True)
    assert _merging.merged(data, 4000, is_kernel=False).X is X
