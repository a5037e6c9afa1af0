import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)


def test_quickstart_beats_the_svc_and_saves_its_figure():
    accuracies = runpy.run_path(str(ROOT / "examples/quickstart.py"))["accuracies"]
    assert accuracies["Myrtle features"][-1] >= accuracies["SVC on pixels"][-1] > 0.95
    assert Path("quickstart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", [p for p in PAGES if python_blocks(p)], ids=lambda p: p.name)
def test_the_code_in_the_docs_runs(page):
    exec(compile("\n".join(python_blocks(page)), str(page), "exec"), {})
