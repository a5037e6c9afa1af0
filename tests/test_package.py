import ast
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import sklearn_convkernel
from sklearn_convkernel import analyze_model
from sklearn_convkernel.plot import ModelNormsDisplay

ROOT = Path(sklearn_convkernel.__file__).parent
COMMON = {"_runtime", "_sklearn", "_pixels"}
MAY_IMPORT = {
    "_runtime": set(),
    "_sklearn": {"_runtime"},
    "design": {*COMMON, "training"},
    "solvers": {*COMMON, "design", "training"},
    "export": {*COMMON, "design", "novelty", "nuisances"},
    "boosted": {*COMMON, "design", "export", "novelty", "nuisances", "solvers", "training"},
    "nuisances": {*COMMON, "design", "solvers", "training"},
    "novelty": {*COMMON, "design", "nuisances", "training"},
    "one_step": {
        *COMMON,
        "boosted",
        "myrtle",
        "nuisances",
        "pretrained",
        "solvers",
        "training",
        "volumes",
        "whitening",
    },
    "volumes": {*COMMON, "design", "myrtle"},
    "layers": {*COMMON, "operators", "recording"},
    "spectrum": {*COMMON, "layers", "operators", "recording"},
    "plot": {*COMMON, "layers", "spectrum"},
    "lipschitz": {*COMMON, "layers", "operators", "recording"},
}


def own_imports():
    """The modules of the package that each one imports, all by their full names."""
    imports = {}
    for file in ROOT.rglob("*.py"):
        *package, stem = file.relative_to(ROOT.parent).with_suffix("").parts
        if package[1:] or stem != "__init__":
            imports[".".join([*package, stem]).removesuffix(".__init__")] = {
                resolve_name("." * node.level + (node.module or alias.name), ".".join(package))
                for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
                if isinstance(node, ast.ImportFrom) and node.level
                for alias in node.names
            }
    return imports


def test_imports_run_one_way():
    imports = own_imports()
    for module in TopologicalSorter(imports).static_order():  # It raises on a cycle.
        subject = module.split(".")[1]
        allowed = {subject, *MAY_IMPORT.get(subject, COMMON)}
        assert {other.split(".")[1] for other in imports[module]} <= allowed, module
        # These three name what others may use in their `__init__.py`.
        for other in (name.split(".") for name in imports[module]):
            assert other[1] not in {"layers", "operators", "recording"} - {subject} or not other[2:]


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("matplotlib.pyplot", "plot", ModelNormsDisplay.from_report),
        ("pandas", "pandas", lambda report: report.to_frame()),
    ],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, module, extra, use):
    report = analyze_model(torch.nn.Linear(2, 2), torch.zeros(1, 2))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        use(report)
