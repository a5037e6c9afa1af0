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
        if python_blocks(page) and page.stem not in ("architecture", "recipes")
    ],
    ids=lambda page: page.name,
)
def test_the_code_in_the_docs_runs(page):
    run_page(page)


def test_the_source_of_features_in_the_architecture_page_is_explained_and_exported():
    names = run_page(ROOT / "docs/architecture.md")
    model, images, labels = names["model"], names["images"][600:], names["labels"][600:]
    assert model.score(images, labels) > 0.9
    scores = names["module"](pixels := torch.tensor(images[:4], requires_grad=True))
    assert_allclose(scores.detach(), model.decision_function(images[:4]), atol=1e-3)
    [slopes] = torch.autograd.grad(scores.amax(dim=1).sum(), pixels)
    expected = slopes.numpy() * (images[:4] - model.channels_["mean"])
    assert_allclose(names["maps"], expected, atol=1e-3)


def test_the_recipes_do_what_they_say():
    names = run_page(ROOT / "docs/recipes.md")
    assert names["vote_accuracy"] > 0.9
    assert names["joint_r2"] > 0.85
    assert set(names["suspects"]) == {10, 20, 30}
    assert names["signal_accuracy"] > 0.9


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
