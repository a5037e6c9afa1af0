"""What a release has stored must open, and give the same results, in every later one."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from sklearn_convkernel.flow._batches import BatchSolver
from tests.models import outputs
from tests.references import relative_error
from tests.saved.write import fit_with_checkpoint
from tests.test_sklearn_contract import CLASSES

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
MODELS = [file for folder in FORMATS for file in sorted(folder.glob("*.pickle"))]
every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def load(file):
    return pickle.loads(file.read_bytes())


def test_the_latest_format_has_every_estimator():
    assert {type(load(file)["model"]) for file in FORMATS[-1].glob("*.pickle")} == set(CLASSES)


@pytest.mark.parametrize("file", MODELS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_saved_model_gives_its_results_and_can_be_cloned(file):
    saved = load(file)
    assert relative_error(outputs(saved["model"], saved["X"]), saved["expected"]) < 1e-4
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
