"""What a release has stored must open, and give the same results, in every later one."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from sklearn_convkernel import ZCATransformer
from sklearn_convkernel._sklearn import formats
from sklearn_convkernel.boosted import _workspace
from sklearn_convkernel.solvers._batches import BatchSolver
from tests.models import outputs
from tests.references import relative_error
from tests.saved.write import cases, fit_with_checkpoint, uncertainty
from tests.test_sklearn_contract import CLASSES

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
MODELS = [file for folder in FORMATS for file in sorted(folder.glob("*.pickle"))]
every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def load(file):
    return pickle.loads(file.read_bytes())


def test_every_format_has_a_folder_and_a_new_one_gets_every_estimator():
    assert {f"format-{n}" for n in range(1, formats.FORMAT + 1)} == {at.name for at in FORMATS}
    assert {type(model) for _, model, *_ in cases()} == set(CLASSES)


@pytest.mark.parametrize("file", MODELS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_saved_model_gives_its_results_and_can_be_cloned(file):
    saved = load(file)
    assert relative_error(outputs(saved["model"], saved["X"]), saved["expected"]) < 1e-4
    if saved.get("uncertainty") is not None:
        assert relative_error(uncertainty(saved["model"], saved["X"]), saved["uncertainty"]) < 1e-4
    assert repr(clone(saved["model"])) == repr(saved["model"])


@every_format
@pytest.mark.parametrize("solver", ["primal", "dual"])
def test_a_saved_model_takes_a_warm_start(folder, solver):
    saved = load(folder / f"classifier-{solver}.pickle")
    model, before = saved["model"], saved["model"].coef_path_
    model.set_params(warm_start=True, early_stopping=False, max_iter=5).fit(saved["X"], saved["y"])
    assert model.n_iter_ == 5
    np.testing.assert_array_equal(model.coef_path_[:, : before.shape[1]], before)


@every_format
def test_a_saved_report_prints_the_same(folder):
    report, text = load(folder / "report.pkl")
    assert repr(report) == text


@every_format
def test_saved_rounds_are_not_solved_again(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(BatchSolver, "solve")
    predictions = fit_with_checkpoint(shutil.copytree(folder / "checkpoint", tmp_path / "copy"))
    assert relative_error(predictions, np.load(folder / "checkpoint.npy")) < 1e-10


@pytest.mark.parametrize("file", MODELS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_saved_model_is_fitted_again_to_the_same_results(file):
    saved = load(file)
    model = saved["model"]
    if hasattr(model, "pilot_scores_"):
        # A later release's pilot may choose otherwise.
        names = "invariance", "windows", "whiten"
        model.set_params(**{name: getattr(model, f"{name}_") for name in names})
    model = pickle.loads(pickle.dumps(model)).fit(saved["X"], saved["y"])
    assert relative_error(outputs(model, saved["X"]), saved["expected"]) < 1e-4


def test_a_model_of_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr(formats, "FORMAT", formats.FORMAT + 1)
    saved = pickle.dumps(ZCATransformer())
    monkeypatch.undo()
    with pytest.raises(ValueError, match="Upgrade the package"):
        pickle.loads(saved)


@pytest.mark.parametrize("name", ["zca", "features", "kernel", "regressor-primal"])
def test_a_format_1_model_refuses_pixels_that_it_cannot_impute(name):
    saved = load(FORMATS[0] / f"{name}.pickle")
    with pytest.raises(ValueError, match="Fit it again"):
        outputs(saved["model"], np.ma.masked_less(saved["X"], 9))


def test_checkpoint_keys_ignore_parameters_that_are_newer_than_format_1():
    old = load(FORMATS[0] / "classifier-primal.pickle")["model"]
    new = next(model for name, model, *_ in cases() if name == "classifier-primal")
    assert old._checkpoint_key() == new._checkpoint_key() == old.parameters_
    assert new.set_params(features__scale_channels=True)._checkpoint_key() != old.parameters_


def test_rounds_outlive_a_new_default_and_a_renamed_class(tmp_path, monkeypatch):
    _, model, X, y = next(case for case in cases() if case[0] == "classifier-primal")
    X = X * [1, 2, 3]
    new = clone(model).set_params(checkpoint_dir=tmp_path)
    old = clone(new).set_params(preprocess__scale_channels=False, features__scale_channels=False)
    expected = [outputs(each.fit(X, y), X) for each in (old, new)]
    assert relative_error(*expected) > 1e-3
    monkeypatch.delattr(BatchSolver, "solve")
    monkeypatch.setattr(
        _workspace, "TriangleSpace", type("Renamed", (_workspace.TriangleSpace,), {})
    )
    np.testing.assert_array_equal([outputs(each.fit(X, y), X) for each in (old, new)], expected)


def test_a_format_1_model_must_be_fitted_again_for_probabilities_and_error_bars():
    classifier, regressor = (
        load(FORMATS[0] / f"{n}-primal.pickle") for n in ("classifier", "regressor")
    )
    # A saved ensemble asks this, and must go on voting as it did.
    assert not hasattr(classifier["model"], "predict_proba")
    with pytest.raises(ValueError, match="must be fitted again"):
        classifier["model"].predict_proba(classifier["X"])
    with pytest.raises(ValueError, match="must be fitted again"):
        regressor["model"].predict(regressor["X"], return_std=True)
    assert (
        classifier["model"]
        .fit(classifier["X"], classifier["y"])
        .predict_proba(classifier["X"])
        .any()
    )


def test_a_format_1_model_is_not_validated_on_rows_that_it_may_have_seen():
    saved = load(FORMATS[0] / "classifier-dual.pickle")
    model = saved["model"].set_params(max_iter=20, flow_time=saved["model"].flow_time_)
    expected = clone(model).fit(saved["X"], saved["y"]).validation_scores_
    model.set_params(warm_start=True).fit(saved["X"], saved["y"])
    np.testing.assert_allclose(model.validation_scores_, expected, atol=1e-4)
