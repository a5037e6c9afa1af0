import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torchvision import transforms
from torchvision.transforms import v2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    ZCATransformer,
)
from sklearn_convkernel._sklearn.descriptions import describe
from sklearn_convkernel.myrtle.exact._tiling import Tiling
from sklearn_convkernel.solvers._batches import BatchSolver
from sklearn_convkernel.solvers._journal import Journal
from tests.models import small_features
from tests.simulated_cuda import simulated_cuda

every_kind = pytest.mark.parametrize(
    "settings",
    [
        {},
        {"solver": "primal"},
        {"solver": "dual", "features": small_features()},
        {"kernel": "rbf", "preprocess": ZCATransformer()},
        {"kernel": MyrtleKernel((1,))},
        {"augment": v2.RandomCrop(7), "features": small_features()},
    ],
    ids=["linear", "primal", "dual", "rbf", "myrtle", "augmented"],
)


@pytest.fixture
def data(digits):
    return digits[0][:70] / 255, digits[1][:70]


@pytest.fixture
def rounds(monkeypatch):
    """Counts the rounds that are solved, and presses Ctrl-C when there have been `limit`."""
    solve = BatchSolver.solve

    def counted(*arguments):
        if counted.count == counted.limit:
            raise KeyboardInterrupt
        counted.count += 1
        return solve(*arguments)

    counted.count, counted.limit = 0, None
    monkeypatch.setattr(BatchSolver, "solve", counted)
    return counted


@every_kind
def test_a_warm_start_adds_the_rounds_of_a_longer_fit(data, rounds, settings):
    warm = BoostedExpmKernelRegressor(
        batch_size=30,
        flow_time=3,
        early_stopping=False,
        warm_start=True,
        random_state=0,
        **settings,
    )
    cold = clone(warm).set_params(max_iter=5).fit(*data)
    rounds.count = 0
    warm.set_params(max_iter=2).fit(*data)
    with pytest.warns(UserWarning, match="learns nothing. Raise max_iter") as caught:
        warm.fit(*data)
    assert caught[0].filename == __file__
    warm.set_params(max_iter=5).fit(*data)
    assert rounds.count == warm.n_iter_ == 5
    assert_allclose(*(list(model.staged_predict(data[0])) for model in (warm, cold)), atol=1e-7)


def test_a_warm_start_stops_early_where_a_cold_one_does(data):
    settings = {"batch_size": 30, "flow_time": 10, "cv": 0.3, "random_state": 0}
    cold = BoostedExpmKernelClassifier(**settings).fit(*data)
    warm = BoostedExpmKernelClassifier(max_iter=1, warm_start=True, **settings).fit(*data)
    warm.set_params(max_iter=100).fit(*data)
    assert 1 < warm.n_iter_ == cold.n_iter_ < 100
    assert_allclose(warm.coef_, cold.coef_, atol=1e-9)


def test_rounds_that_do_not_fit_the_new_data_do_not_stop_a_warm_start_early(rng):
    X, slopes = rng.standard_normal((200, 5)), rng.standard_normal(5)
    model = BoostedExpmKernelRegressor(batch_size=60, warm_start=True, max_iter=60, random_state=0)
    y = X @ slopes + 0.1 * rng.standard_normal(200)
    assert model.fit(X, y).fit(X, -y).score(X, -y) > 0.99


@pytest.mark.parametrize("batch_size", [100, 2560])
def test_a_warm_start_begins_again_on_features_that_a_pipeline_drew_anew(digits, batch_size):
    classifier = BoostedExpmKernelClassifier(batch_size=batch_size, warm_start=True, random_state=0)
    model = make_pipeline(small_features(), classifier).fit(*digits)
    model[0].set_params(random_state=1)
    with pytest.warns(UserWarning, match="other features.*begins again.*nest them") as caught:
        model.fit(*digits)
    assert "pipeline" in caught[0].filename
    assert_array_equal(classifier.coef_, clone(model).fit(*digits)[-1].coef_)
    with pytest.warns(UserWarning, match="other features.*must undo"):
        model.set_params(myrtlerandomfeatures__random_state=2).fit(digits[0][1:], digits[1][1:])


@pytest.mark.parametrize("batch_size", [100, 2560])
@pytest.mark.parametrize("features", [None, small_features()], ids=["pixels", "networks"])
def test_a_warm_start_on_a_few_new_samples_builds_on_the_model(digits, batch_size, features):
    images, labels = digits[0].reshape(300, -1) if features is None else digits[0], digits[1]
    model = BoostedExpmKernelClassifier(
        features=features, batch_size=batch_size, warm_start=True, random_state=0
    ).fit(images[:170], labels[:170])
    n_rounds, scores = model.n_iter_, model.decision_function(images)
    before = model.score(images[200:], labels[200:])
    model.fit(images[170:200], labels[170:200])
    assert model.n_iter_ > n_rounds
    assert_array_equal(list(model.staged_predict(images))[n_rounds - 1], scores.argmax(axis=1))
    assert model.score(images[200:], labels[200:]) > before - 0.03
    with pytest.raises(ValueError, match="set of classes"):
        model.fit(images[:30], labels[:30] + 1)
    assert len(model.classes_) == 10


@pytest.mark.parametrize("n_present", [1, 4])
def test_a_warm_start_on_a_few_samples_that_lack_classes_keeps_those(digits, n_present):
    images, labels = digits
    model = BoostedExpmKernelClassifier(features=small_features(), warm_start=True, random_state=0)
    model.fit(images[:150], labels[:150])
    before, novelty = model.score(images[220:], labels[220:]), model.novelty(images[220:])
    new = 150 + np.flatnonzero(labels[150:220] < n_present)[:20]
    model.fit(images[new], labels[new])
    assert model.predict_proba(images[:2]).shape == (2, 10)
    assert model.score(images[220:], labels[220:]) > before - 0.03
    assert np.abs(model.novelty(images[220:]) - novelty).mean() < 0.05
    assert model.held_out_predictions_.shape == new.shape


def test_one_solve_of_the_same_data_is_fitted_anew(data):
    model = BoostedExpmKernelRegressor(warm_start=True, random_state=0).fit(*data)
    model.set_params(kernel="rbf")
    assert_array_equal(model.fit(*data).dual_coef_, clone(model).fit(*data).dual_coef_)


def test_a_warm_start_that_stops_early_learns_from_new_samples(rng):
    X, slopes = rng.standard_normal((900, 200)), rng.standard_normal(200)
    y = X @ slopes + rng.standard_normal(900)
    model = BoostedExpmKernelRegressor(batch_size=60, warm_start=True, max_iter=200, random_state=0)
    before = model.fit(X[:130], y[:130]).score(X[400:], y[400:])
    assert model.fit(X[130:260], y[130:260]).score(X[400:], y[400:]) > before + 0.1


def test_a_primal_model_can_go_on_with_new_samples(digits):
    images, labels = digits
    model = BoostedExpmKernelClassifier(
        batch_size=40, max_iter=3, early_stopping=False, warm_start=True
    )
    before = model.fit(images[:100], labels[:100]).decision_function(images)
    model.set_params(max_iter=12).fit(images[100:], labels[100:])
    assert_array_equal(list(model.staged_predict(images))[2], before.argmax(axis=1))
    assert model.score(images[100:], labels[100:]) > np.mean(
        before.argmax(axis=1)[100:] == labels[100:]
    )


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"features__bias": 0}, lambda X, y: (X, y), "change of features__bias"),
        ({"max_iter": 1}, lambda X, y: (X, y), "counts the 2 rounds"),
        ({}, lambda X, y: (X[::-1], y[::-1]), "change of X"),
        ({}, lambda X, y: (X, y % 3), "set of classes"),
        ({}, lambda X, y: (X[:, 1:], y), "shape of a sample"),
    ],
)
def test_a_warm_start_that_would_mix_two_models_is_refused(data, settings, change, message):
    model = BoostedExpmKernelClassifier(
        features=small_features(),
        solver="dual",
        batch_size=30,
        max_iter=2,
        early_stopping=False,
        warm_start=True,
    )
    before = model.fit(*data).decision_function(data[0])
    with pytest.raises(ValueError, match=message + r".*warm_start=False"):
        model.set_params(**settings).fit(*change(*data))
    assert_array_equal(model.decision_function(data[0]), before)


@pytest.mark.parametrize("first", [{"batch_size": 30}, {"augment": torch.fliplr}])
def test_rounds_are_kept_when_the_new_data_is_one_batch(data, first):
    settings = {"flow_time": 0.1, "early_stopping": False}
    model = BoostedExpmKernelRegressor(max_iter=2, warm_start=True, **settings, **first).fit(*data)
    images, labels = data[0][:25], data[1][:25]
    before = model.predict(images)
    added = BoostedExpmKernelRegressor(**settings).fit(images, labels - before).predict(images)
    model.set_params(augment=None, max_iter=3).fit(images, labels)
    assert_allclose(list(model.staged_predict(images))[1:], [before, before + added], atol=1e-8)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("kernel", lambda scale: lambda X, Y: scale * X @ Y.T),
        ("features", lambda scale: FunctionTransformer(lambda X: scale * X)),
    ],
)
def test_a_warm_start_tells_two_lambdas_apart(rng, name, make):
    X, y = rng.random((20, 3)), rng.random(20)
    model = BoostedExpmKernelRegressor(batch_size=10, max_iter=1, flow_time=1, warm_start=True)
    model.set_params(**{name: make(1)}).fit(X, y).set_params(max_iter=2).fit(X, y)
    with pytest.raises(ValueError, match=f"change of {name}"):
        model.set_params(**{name: make(9)}).fit(X, y)


def test_a_warm_start_refuses_other_columns(rng):
    X, y = pd.DataFrame(rng.random((20, 3)), columns=list("abc")), rng.random(20)
    model = BoostedExpmKernelRegressor(batch_size=10, max_iter=1, flow_time=1, warm_start=True)
    with pytest.raises(ValueError, match="columns of X"):
        model.fit(X, y).fit(X[list("cba")], y)


def test_a_warm_start_accepts_changes_that_change_nothing(data):
    model = BoostedExpmKernelRegressor(
        features=make_pipeline(small_features()), batch_size=30, max_iter=1, early_stopping=False
    )
    model.set_params(warm_start=True).fit(*data)
    model.set_params(degree=np.int64(3), features__myrtlerandomfeatures__verbose=False)
    assert model.set_params(max_iter=2).fit(*data).n_iter_ == 2


def test_a_warm_start_moves_its_steps_to_their_new_device(data):
    model = BoostedExpmKernelRegressor(
        preprocess=ZCATransformer(device="cuda"),
        features=make_pipeline(small_features().set_params(device="cuda")),
        batch_size=30,
        max_iter=1,
        flow_time=1,
        early_stopping=False,
        warm_start=True,
    )
    with simulated_cuda():
        before = model.fit(*data).predict(data[0])
    model.set_params(preprocess__device="cpu", features__myrtlerandomfeatures__device="cpu")
    model.set_params(max_iter=2).fit(*data)
    assert model.preprocess_.device == model.features_[0].device == "cpu"
    assert_allclose(next(model.staged_predict(data[0])), before, atol=1e-3)


def test_a_warm_start_takes_a_kernels_new_folder_only_if_it_succeeds(data, rounds, tmp_path):
    model = BoostedExpmKernelRegressor(
        kernel=MyrtleKernel((1,)), batch_size=30, max_iter=1, early_stopping=False, warm_start=True
    )
    model.fit(*data).set_params(max_iter=2, kernel__checkpoint_dir=tmp_path)
    rounds.limit = rounds.count
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data)
    assert any(tmp_path.iterdir())
    assert model.kernel_.checkpoint_dir is None
    rounds.limit = None
    assert model.fit(*data).kernel_.checkpoint_dir == tmp_path


@every_kind
def test_an_interrupted_fit_goes_on_from_its_last_round(data, rounds, tmp_path, settings):
    model = BoostedExpmKernelRegressor(
        batch_size=30, max_iter=4, cv=0.3, random_state=0, **settings
    )
    expected = clone(model).fit(*data)
    n_rounds, rounds.count = rounds.count, 0
    model.set_params(checkpoint_dir=tmp_path)
    for rounds.limit in (3, n_rounds - 1):
        with pytest.raises(KeyboardInterrupt):
            clone(model).fit(*data)
    rounds.limit = None
    assert_array_equal(model.fit(*data).coef_path_, expected.coef_path_)
    assert_array_equal(model.validation_scores_, expected.validation_scores_)
    assert rounds.count == n_rounds


def test_an_unseeded_fit_goes_on_too_and_half_written_files_are_not_used(data, rounds, tmp_path):
    model = BoostedExpmKernelRegressor(batch_size=30, max_iter=3, cv=0.3, checkpoint_dir=tmp_path)
    expected, n_rounds = model.fit(*data).coef_, rounds.count
    assert_array_equal(model.fit(*data).coef_, expected)
    assert rounds.count == n_rounds
    model.set_params(random_state=0, checkpoint_dir=tmp_path / "seeded")
    expected = model.fit(*data).coef_
    for path in sorted(model.checkpoint_dir.iterdir()):
        path.write_bytes(path.read_bytes()[:-40])
        assert_array_equal(model.fit(*data).coef_, expected)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"learning_rate": 0.5}, lambda X, y: (X, y)),
        ({"random_state": 1}, lambda X, y: (X, y)),
        ({"augment": lambda image: 2 * image}, lambda X, y: (X, y)),
        ({}, lambda X, y: (X, -y)),
        ({}, lambda X, y: (np.concatenate([X[:-1], X[:1]]), y)),
    ],
    ids=["setting", "seed", "body of a function", "targets", "one image"],
)
def test_rounds_of_another_fit_are_not_used(data, tmp_path, settings, change):
    def mirror(image):
        return torch.fliplr(image)

    mirror.__qualname__ = "<lambda>"
    model = BoostedExpmKernelRegressor(
        augment=mirror, max_iter=2, flow_time=1, cv=0.3, random_state=0
    )
    model.set_params(checkpoint_dir=tmp_path).fit(*data)
    actual = model.set_params(**settings).fit(*change(*data)).coef_
    assert_array_equal(actual, model.set_params(checkpoint_dir=None).fit(*change(*data)).coef_)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"random_state": np.random.RandomState(n)},
        lambda n: {"augment": lambda image: image.flip(n), "fit_intercept": False},
        lambda n: {"kernel": lambda *pair: rbf_kernel(*(X[:, 4, :, 0] for X in pair), n * 1e-6)},
    ],
    ids=["RandomState", "the same kernel from other pixels", "a nearly constant kernel"],
)
def test_fits_whose_settings_read_alike_do_not_share_rounds(data, tmp_path, make):
    def fit(n, folder):
        model = BoostedExpmKernelRegressor(batch_size=30, max_iter=1, flow_time=1, random_state=0)
        return model.set_params(checkpoint_dir=folder, **make(n)).fit(*data).coef_path_

    fit(1, tmp_path)
    assert_array_equal(fit(2, tmp_path), fit(2, None))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: v2.RandomApply([v2.RandomRotation(9)], p),
        lambda p: transforms.Compose([transforms.RandomChoice([abs, torch.fliplr], [p, 1])]),
        lambda p: torch.nn.Sequential(v2.RandomApply([abs], p)),
        lambda p: {"weights": np.insert(np.zeros(2000), 1000, p)},
    ],
)
def test_a_description_holds_what_a_repr_leaves_out(make):
    assert describe(make(0.5)) == describe(make(0.5)) != describe(make(0.51))


def test_a_fit_goes_on_although_its_transform_has_its_own_generator(data, rounds, tmp_path, rng):
    model = BoostedExpmKernelRegressor(
        augment=lambda image: image + rng.random(), max_iter=2, early_stopping=False
    )
    expected = model.set_params(checkpoint_dir=tmp_path).fit(*data).coef_
    assert_array_equal(model.fit(*data).coef_, expected)
    assert rounds.count == 2


@pytest.mark.parametrize(("darkest", "contrast"), [(100, 64), (200, 48), (200, 16)])
def test_another_backends_rounding_does_not_lose_the_rounds(
    data, tmp_path, rounds, darkest, contrast
):
    faint = darkest + contrast * data[0][:40, ..., 0]
    model = BoostedExpmKernelRegressor(
        batch_size=20, max_iter=2, flow_time=10, early_stopping=False, checkpoint_dir=tmp_path
    )
    for backend in ("torch", "fused"):
        model.set_params(kernel=MyrtleKernel(backend=backend)).fit(faint, data[1][:40])
    assert rounds.count == 2


@pytest.mark.parametrize(
    "settings",
    [{"flow_time": 0.1, "early_stopping": False}, {"flow_time": 1e-3, "cv": 0.3}, {"cv": 0.3}],
    ids=["fixed", "early stopping", "automatic"],
)
def test_rounds_are_found_under_another_max_iter(data, rounds, tmp_path, settings):
    model = BoostedExpmKernelRegressor(batch_size=30, random_state=0, **settings)
    expected = {n: clone(model).set_params(max_iter=n).fit(*data).coef_path_ for n in (9, 12)}
    rounds.count = 0
    clone(model).set_params(max_iter=12).fit(*data)
    n_solved, rounds.count = rounds.count, 0
    for max_iter in (9, 12, 9):
        model.set_params(checkpoint_dir=tmp_path, max_iter=max_iter).fit(*data)
        assert_array_equal(model.coef_path_, expected[max_iter])
    assert rounds.count == n_solved


def test_max_iter_is_searched_for_only_in_a_folder_of_an_older_format(data, tmp_path, monkeypatch):
    model = BoostedExpmKernelRegressor(batch_size=30, max_iter=2, checkpoint_dir=tmp_path)
    model.fit(*data)
    entries, load = [], Journal.load
    monkeypatch.setattr(Journal, "load", lambda *a: entries.append(a[1]) or load(*a))
    model.set_params(learning_rate=0.5).fit(*data)
    assert entries.count("start") < 5


def test_an_automatic_time_follows_a_raised_max_iter(data, tmp_path):
    model = BoostedExpmKernelRegressor(batch_size=30, early_stopping=False, random_state=0)
    clone(model).set_params(checkpoint_dir=tmp_path, max_iter=2).fit(*data)
    expected = model.set_params(max_iter=4).fit(*data).coef_
    assert_array_equal(model.set_params(checkpoint_dir=tmp_path).fit(*data).coef_, expected)


@pytest.mark.parametrize(
    ("kernel", "first", "second"),
    [("linear", "nothing", "all"), ("rbf", "nothing", "all"), ("rbf", "all", "nothing")],
)
def test_rounds_are_found_with_other_free_memory(
    data, rounds, tmp_path, keep, kernel, first, second
):
    model = BoostedExpmKernelRegressor(
        kernel=kernel, batch_size=30, max_iter=2, early_stopping=False, checkpoint_dir=tmp_path
    )
    for room in (first, second):
        keep(room)
        model.fit(*data)
    assert rounds.count == 2


def test_the_folder_keeps_an_exact_kernels_tiles_of_the_fit_alone(data, tmp_path, monkeypatch):
    model = BoostedExpmKernelRegressor(
        kernel=MyrtleKernel((1,)), checkpoint_dir=tmp_path, random_state=0
    )
    expected = model.fit(*data).dual_coef_
    files = set(tmp_path.iterdir())
    model.predict(data[0][:3])
    assert files == set(tmp_path.iterdir())
    monkeypatch.delattr(Tiling, "compute")
    assert_array_equal(model.fit(*data).dual_coef_, expected)


@pytest.mark.parametrize("kernel", ["linear", MyrtleKernel((1,))], ids=["rounds", "tiles"])
def test_a_full_disk_does_not_end_a_fit(data, tmp_path, monkeypatch, kernel):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    model = BoostedExpmKernelRegressor(kernel=kernel, batch_size=30, max_iter=2, random_state=0)
    expected = model.fit(*data).coef_path_
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match=f"{tmp_path.name}.*No space left"):
        model.set_params(checkpoint_dir=tmp_path).fit(*data)
    assert_array_equal(model.coef_path_, expected)
    assert not any(tmp_path.iterdir())
