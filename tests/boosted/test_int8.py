import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures
from sklearn_convkernel._runtime import products
from sklearn_convkernel._runtime.products import Int8Block, add_inner_products, squared_lengths
from sklearn_convkernel.boosted import _workspace
from sklearn_convkernel.design import _plan
from sklearn_convkernel.myrtle.features import _features
from tests.references import relative_error

FEATURES = MyrtleRandomFeatures(n_components=2000, random_state=0)


@pytest.fixture
def int8(monkeypatch):
    """Small data is rounded too, on any processor."""
    monkeypatch.setattr(_plan, "_FEWEST_INT8_ROWS", 1)
    monkeypatch.setattr(_workspace, "has_fast_int8", lambda device: True)
    monkeypatch.setattr(_features, "_COLUMNS_PER_BLOCK", 800)


def classifier(**settings):
    settings = {"features": FEATURES, "max_iter": 8, "gamma": 0.25, "device": "cpu"} | settings
    return BoostedExpmKernelClassifier(random_state=0, **settings)


@pytest.mark.parametrize("path", ["torch", "our kernel", "float32"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 40, 333), (40, 1, 333), (37, 50, 1), (9, 70, 64)])
def test_products_are_those_of_the_rounded_rows(rng, monkeypatch, path, shape):
    monkeypatch.setattr(products, "_INT8_TILE_ROWS", 16)
    monkeypatch.setattr(products, "has_fast_int8", lambda device: path != "float32")
    monkeypatch.setattr(products, "_torch_has_fast_int8", lambda: path == "torch")
    *counts, width = shape
    rows = [torch.tensor(rng.standard_t(2, (n, width)), dtype=torch.float32) for n in counts]
    rows[1][-1] = 1
    left, right = (Int8Block.of(part, torch.ones(width)) for part in rows)
    # As a slice of the kept features.
    right = Int8Block(torch.cat([right.levels] * 2, dim=1)[:, :width], right.norms)
    exact = [block.to(torch.float64).numpy() for block in (left, right)]
    assert np.all(np.abs(exact[0] - (rows[0] - 1).numpy()) <= 0.501 * left.norms[:, :1].numpy())
    start = torch.ones(counts[0] + 1, counts[1] + 1)
    add_inner_products(start[:-1, :-1], left, right)
    assert (start[-1] == 1).all()
    assert (start[:, -1] == 1).all()
    sums = start[:-1, :-1]
    assert_allclose(sums, 1 + exact[0] @ exact[1].T, atol=1e-6 * np.abs(sums.numpy()).max())
    assert_allclose(squared_lengths(left), np.square(exact[0]).sum(axis=1), rtol=1e-5)


def test_very_long_rows_do_not_overflow():
    rows, sums = Int8Block.of(torch.ones(2, 140_000), torch.zeros(140_000)), torch.zeros(2, 2)
    add_inner_products(sums, rows, rows)
    assert_allclose(sums, 140_000, rtol=1e-4)


@pytest.mark.parametrize("batch_size", [80, 2560])
@pytest.mark.parametrize("settings", [{}, {"solver": "dual"}, {"kernel": "rbf"}], ids=str)
def test_rounding_hardly_moves_a_model_whatever_is_kept(
    digits, request, keep, batch_size, settings
):
    train, new = (digits[0][:200], digits[1][:200]), digits[0][200:]
    model = classifier(batch_size=batch_size, flow_time=10, early_stopping=False, **settings)
    exact = model.fit(*train).decision_function(new)
    request.getfixturevalue("int8")
    rounded = model.fit(*train).decision_function(new)
    assert model.int8_features_
    assert 0 < relative_error(rounded, exact) < 3e-3
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(new), rounded, atol=1e-4)
    keep("nothing")
    assert_allclose(model.fit(*train).decision_function(new), rounded, atol=1e-4)


class Doubled(MyrtleRandomFeatures):
    def iter_blocks(self, X):
        return (2 * block for block in super().iter_blocks(X + 0))


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, np.float64),
        ({"features": clone(FEATURES).set_params(precision="float64")}, np.float32),
        ({"features": clone(FEATURES).set_params(standardize=False)}, np.float32),
        ({"features": Doubled(n_components=2000)}, np.float32),
        ({"features": make_pipeline(FEATURES)}, np.float32),
        ({"kernel": "laplacian"}, np.float32),
    ],
)
def test_all_else_keeps_full_precision(digits, int8, settings, dtype):
    assert (
        not classifier(**settings).fit(digits[0][:40].astype(dtype), digits[1][:40]).int8_features_
    )


def test_a_processor_without_int8_products_keeps_full_precision(digits, int8, monkeypatch):
    monkeypatch.setattr(_workspace, "has_fast_int8", lambda device: False)
    assert not classifier().fit(*digits).int8_features_


def test_a_checkpoint_keeps_its_precision(digits, request, tmp_path):
    model = classifier(kernel="rbf", batch_size=100, checkpoint_dir=tmp_path)
    expected = model.fit(*digits).coef_path_
    request.getfixturevalue("int8")
    assert_array_equal(model.fit(*digits).coef_path_, expected)
    assert not model.int8_features_
