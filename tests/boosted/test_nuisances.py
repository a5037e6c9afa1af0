import pickle

import numpy as np
import pytest
import torch
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm, fractional_matrix_power
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from torchvision.transforms import v2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from sklearn_convkernel._pixels.axes import Axes
from sklearn_convkernel.boosted import _workspace
from sklearn_convkernel.design import _plan
from sklearn_convkernel.myrtle.features import _features
from sklearn_convkernel.nuisances import _penalising
from sklearn_convkernel.nuisances._kinds import KINDS
from sklearn_convkernel.nuisances._pairs import Pairs
from sklearn_convkernel.solvers._batches import BatchSolver
from tests.common.test_global_state import global_state
from tests.models import small_features
from tests.references import relative_error
from tests.simulated_cuda import simulated_cuda

FIXED = {"flow_time": 20, "gamma": 0.3, "max_iter": 3, "early_stopping": False, "random_state": 0}
NESTED = {"preprocess": ZCATransformer(), "features": small_features(precision="float64")}


def smear(image):
    return (image + image.roll(1, 2)) / 2


@pytest.fixture(scope="module")
def data(digits):
    return digits[0][:80] / 255, digits[1][:80], digits[0][80:110] / 255


@pytest.fixture(scope="module")
def mapped(data):
    """The training and new features times (I + D^T D / ridge)^-1/2, and the variance before it."""
    model = BoostedExpmKernelRegressor(nuisances=[smear], solver="dual", **NESTED, **FIXED)
    pairs, (images, _, new) = model.fit(*data[:2]).nuisance_pairs_, data

    def features(images):
        return model.features_.transform(model.preprocess_.transform(images))

    # The change comes before the whitening.
    raw = model.preprocess_.inverse_transform(pairs["before"])
    deltas = features((raw + np.roll(raw, 1, axis=2)) / 2) - features(raw)
    ridge = len(deltas) * features(images).var(axis=0).sum() / 20_000
    matrix = fractional_matrix_power(np.eye(256) + deltas.T @ deltas / ridge, -0.5).real
    return features(images) @ matrix, features(new) @ matrix, features(images).var(axis=0).sum()


def test_one_solve_is_the_flow_of_the_dense_tangent_kernel(data, mapped):
    (images, y, new), (train, test) = data, (at - mapped[0].mean(axis=0) for at in mapped[:2])
    block = np.block([[-train @ train.T, (y - y.mean())[:, None]], [np.zeros((1, 81))]])
    expected = test @ train.T @ expm(20 * block)[:80, 80] + y.mean()
    model = BoostedExpmKernelRegressor(nuisances=[smear], **NESTED, **FIXED).fit(images, y)
    assert_allclose(model.predict(new), expected, atol=1e-5)
    assert model.nuisances_ == (smear,)
    assert (
        relative_error(
            clone(model).set_params(nuisances=None).fit(images, y).predict(new), expected
        )
        > 0.01
    )


@pytest.mark.parametrize("kept", ["all", "gram", "nothing"])
@pytest.mark.parametrize("batch_size", [30, 2560])
@pytest.mark.parametrize(
    "settings", [{}, {"solver": "dual"}, {"solver": "primal"}, {"kernel": "rbf"}], ids=str
)
def test_every_route_is_the_plain_fit_of_the_mapped_features(
    data, mapped, keep, monkeypatch, kept, batch_size, settings
):
    plain = BoostedExpmKernelRegressor(batch_size=batch_size, **settings, **FIXED)
    left = mapped[0].var(axis=0).sum() / mapped[2]
    expected = clone(plain).set_params(gamma=0.3 / left).fit(mapped[0], data[1]).predict(mapped[1])
    keep(kept)
    monkeypatch.setattr(_features, "_COLUMNS_PER_BLOCK", 128)
    monkeypatch.setattr(_penalising, "PART_BYTES", 40 * data[0][0].nbytes)
    model = clone(plain).set_params(nuisances=[smear], **NESTED).fit(*data[:2])
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(each.predict(data[2]), expected, atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_warm_starts_and_checkpoints_keep_the_penalty(data, tmp_path, monkeypatch, kernel):
    model = BoostedExpmKernelRegressor(nuisances=["noise", smear], kernel=kernel, batch_size=30)
    model.set_params(checkpoint_dir=tmp_path, **NESTED, **FIXED)
    expected = clone(model).fit(*data[:2]).predict(data[2])
    warm = clone(model).set_params(warm_start=True, max_iter=1, checkpoint_dir=None).fit(*data[:2])
    assert_allclose(
        warm.set_params(max_iter=3).fit(*data[:2]).predict(data[2]), expected, atol=1e-5
    )
    with pytest.raises(ValueError, match="change of nuisances"):
        warm.set_params(max_iter=4, nuisances=None).fit(*data[:2])
    other = clone(model).set_params(nuisances=["noise"]).fit(*data[:2]).predict(data[2])
    assert relative_error(other, expected) > 1e-3
    monkeypatch.delattr(BatchSolver, "solve")
    assert_array_equal(model.fit(*data[:2]).predict(data[2]), expected)


@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf"}, {"augment": torch.clone}], ids="".join)
def test_a_card_and_workers_give_the_same_model(data, settings):
    model = BoostedExpmKernelRegressor(
        nuisances="auto", batch_size=30, **NESTED, **FIXED, **settings
    )
    expected = clone(model).set_params(device="cpu").fit(*data[:2]).predict(data[2])
    with simulated_cuda() as card:
        assert_allclose(model.fit(*data[:2]).predict(data[2]), expected, atol=1e-5)
    assert card.n_operations_on_card
    with parallel_config("threading"):
        model.set_params(n_jobs=2, device="cpu").fit(*data[:2])
        assert_allclose(model.predict(data[2]), expected, atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_int8_hardly_moves_it(digits, monkeypatch, kernel):
    features = MyrtleRandomFeatures(n_components=2000, random_state=0)
    model = BoostedExpmKernelClassifier(
        features=features, nuisances="noise", kernel=kernel, **FIXED
    )
    (images, labels), new = (at[:100] for at in digits), digits[0][100:120]
    expected = model.fit(images, labels).decision_function(new)
    monkeypatch.setattr(_plan, "_FEWEST_INT8_ROWS", 1)
    monkeypatch.setattr(_workspace, "has_fast_int8", lambda device: True)
    rounded = model.fit(images, labels).decision_function(new)
    assert model.int8_features_
    assert relative_error(rounded, expected) < 0.02
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(new), rounded, atol=1e-3)
    assert_allclose(model.to_torch()(torch.tensor(new)), rounded, atol=1e-3)


@pytest.mark.xdist_group("gradients")
def test_an_rbf_model_is_exported_and_explained_with_its_penalty(data, monkeypatch):
    monkeypatch.setattr("sklearn_convkernel.boosted._heat_maps._STEPS", [1])
    monkeypatch.setattr("sklearn_convkernel.boosted._heat_maps._shared_out", lambda maps, _: maps)
    model = BoostedExpmKernelRegressor(nuisances=[smear], kernel="rbf", **NESTED, **FIXED)
    pixels = torch.tensor(data[2][:3], requires_grad=True)
    scores = model.fit(*data[:2]).to_torch()(pixels)
    assert_allclose(scores.detach(), model.predict(data[2][:3]), atol=1e-4)
    deviations = data[2][:3] - gaussian_filter(data[2][:3], 2, axes=(1, 2))
    expected = (torch.autograd.grad(scores.sum(), pixels)[0].numpy() * deviations).sum(axis=3)
    assert relative_error(model.explain(data[2][:3]), expected) < 1e-3


@pytest.mark.parametrize(
    "nuisances", [v2.GaussianBlur(3), [v2.RandomAffine(5)]], ids=["one", "list"]
)
def test_torchvisions_transforms_survive_a_clone(data, nuisances):
    model = clone(ConvKernelClassifier(effort=0.02, nuisances=nuisances)).fit(*data[:2])
    assert isinstance(model.nuisances_[0], v2.Transform)


def test_a_warm_start_tells_two_lambdas_apart(data):
    first, second = ([lambda image, gain=gain: gain * image] for gain in (0.5, 2))
    model = BoostedExpmKernelRegressor(nuisances=first, batch_size=30, warm_start=True, **FIXED)
    model.fit(*data[:2]).set_params(max_iter=4).fit(*data[:2])
    with pytest.raises(ValueError, match="change of nuisances"):
        model.set_params(max_iter=5, nuisances=second).fit(*data[:2])


def test_a_linear_model_keeps_nothing_more(data):
    model = BoostedExpmKernelClassifier(**NESTED, **FIXED)
    plain = len(pickle.dumps(model.fit(*data[:2])))
    before = global_state()
    model.set_params(nuisances=[*KINDS, v2.GaussianNoise()]).fit(*data[:2])
    assert global_state() == before
    assert len(pickle.dumps(model.set_params(nuisances=[*KINDS]).fit(*data[:2]))) < plain + 300


@pytest.mark.parametrize("shape", [(9, 12), (9, 12, 3), (5, 12, 12), (64, 2), (64, 1)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_small_keeps_missing_pixels_and_ignores_units(rng, kind, shape):
    X = rng.standard_normal((20, *shape))
    has_bands = shape != (9, 12)
    X[:, 0, 0], layout = np.nan, (None, "auto")
    if not (pairs := Pairs(X, [kind], Axes.of(X, *layout))):
        assert shape in {"compression": [(64, 2), (64, 1)], "colour": [(9, 12), (64, 1)]}[kind]
        return
    changed = pairs.changed(slice(None))
    assert_array_equal(np.isnan(changed), np.isnan(X[pairs.rows]))
    assert 0.005 < np.nanstd(changed - X[pairs.rows]) < 1.5
    assert_array_equal(pairs.changed(slice(2, 4)), changed[2:4])
    axis = 0 if shape[0] == 5 else -1
    units = np.logspace(-3, 3, shape[axis]) if has_bands else np.array([7.0])
    units = units.reshape(-1, 1, 1) if axis == 0 else units
    other = Pairs((X + 100) * units, [kind], Axes.of(X, *layout)).changed(slice(None))
    assert_allclose(other / units - 100, changed, atol=1e-6)


def test_a_fill_value_is_not_smeared_into_its_neighbours(rng):
    X = rng.standard_normal((40, 12, 12))
    X[::2, 5, 5] = -9999
    pairs = Pairs(X, [*KINDS], Axes.of(X))
    assert np.abs(pairs.changed(slice(None)) - X[pairs.rows]).max() < 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nuisances": ["blur"]}, "list of 'focus'"),
        ({"nuisances": True}, "list of 'focus'"),
        ({"nuisances": "auto", "kernel": MyrtleKernel()}, "'linear', 'rbf' or 'poly'"),
        ({"nuisances": [lambda image: image[:, 1:]]}, "A nuisance must return images of one shape"),
        ({"nuisances": [v2.ColorJitter(0.2)]}, "A nuisance forced pixels into the range 0 to 1"),
    ],
)
def test_nuisances_that_cannot_work_are_explained(digits, settings, message):
    with pytest.raises(ValueError, match=message):
        BoostedExpmKernelClassifier(**settings).fit(*digits)
