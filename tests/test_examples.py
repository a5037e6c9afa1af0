import re
import runpy
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot
from numpy.testing import assert_allclose

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def test_quickstart_beats_the_svc_and_saves_its_figure():
    accuracies = runpy.run_path(str(ROOT / "examples/quickstart.py"))["accuracies"]
    assert accuracies["ConvKernelClassifier"][-1] >= accuracies["SVC on pixels"][-1] > 0.95
    assert Path("quickstart.png").read_bytes().startswith(b"\x89PNG")


def test_tiles_from_files_score_as_clean_standardised_arrays_do():
    from_files, clean = runpy.run_path(str(ROOT / "examples/satellite_tiles.py"))["scores"].values()
    assert from_files >= clean - 0.02 > 0.8


def run_page(page):
    exec(compile("\n".join(python_blocks(page)), str(page), "exec"), names := {})
    return names


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if python_blocks(page) and page.stem not in ("architecture", "recipes", "trust")
    ],
    ids=lambda page: page.name,
)
def test_the_code_in_the_docs_runs(page):
    run_page(page)


def test_the_source_of_features_in_the_architecture_page_is_explained_and_exported():
    names = run_page(ROOT / "docs/architecture.md")
    model, images, labels = names["model"], names["images"][600:], names["labels"][600:]
    assert model.score(images, labels) > 0.9
    scores = names["module"](torch.tensor(images[:4]))
    assert_allclose(scores.detach(), model.decision_function(images[:4]), atol=1e-3)
    assert names["maps"].shape == (4, 8, 8)
    assert names["maps"].any()


def test_the_recipes_do_what_they_say():
    names = run_page(ROOT / "docs/recipes.md")
    assert names["vote_accuracy"] > 0.9
    assert names["joint_r2"] > 0.85
    assert names["signal_accuracy"] > 0.9


@pytest.mark.parametrize("n_classes", [2, 7])
def test_the_job_in_the_manual_does_what_it_says(n_classes):
    code = "\n".join(python_blocks(ROOT / "docs/trust.md"))
    exec(code.replace("known = 7", f"known = {n_classes}"), names := {})
    assert {5, 15, 25} <= set(names["suspects"])
    assert names["is_novel"][names["new_labels"] < n_classes].mean() < 0.15
    assert names["is_novel"][names["new_labels"] >= n_classes].mean() > 0.3
    assert (names["predicted"] == names["model"].predict(names["new"])).all()


def test_zeroing_the_last_value_makes_the_error_fall_as_one_over_n():
    display = runpy.run_path(str(ROOT / "examples/spectra.py"))["errors"]
    plain, zeroed = display.errors["circulant"], display.zeroed_errors
    assert plain[-2] / plain[-1] == pytest.approx(2**0.5, rel=0.02)
    assert zeroed[-2] / zeroed[-1] == pytest.approx(2, rel=0.02)


def test_the_classifier_is_certified_and_an_attack_needs_more_than_its_radii():
    example = runpy.run_path(str(ROOT / "examples/certified_classifier.py"), run_name="__main__")
    assert example["certified"] > 0.75
    assert example["changed"][1] == 0 < example["changed"][2]


def test_the_second_process_collapses_to_the_centre_tap():
    shares = runpy.run_path(str(ROOT / "examples/capping.py"))["outer_shares"]
    assert shares[-1] < 1e-3 < 0.8 < shares[0]
