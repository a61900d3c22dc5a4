"""The package layers, and the documentation of the public names."""

import ast
import inspect
from pathlib import Path

import pytest

import recaudit

PACKAGE = Path(recaudit.__file__).parent
STAGES = ["importer", "check", "audit", "distill", "train", "evaluate", "export", "replay"]
LOWER_LAYERS = ["records", "scenarios", "guard", "rollout", "env", "policy", "robot"]
LAYERS = [
    *([name] for name in ("cli", "workflows", "report")),
    STAGES,
    *([name] for name in (*LOWER_LAYERS, "networks", "engines", "store")),
]
DEPTH = {name: index for index, names in enumerate(LAYERS) for name in names}


def find_imported_packages(source):
    """Return the first component under `recaudit` of everything that `source` imports."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would hide a dependency"
            for alias in node.names:
                is_export = node.module == "recaudit" and alias.name in recaudit.__all__
                defined_in = getattr(recaudit, alias.name).__module__ if is_export else None
                modules.append(defined_in or f"{node.module}.{alias.name}")
    return {name.split(".")[1] for name in modules if name.startswith("recaudit.")}


@pytest.mark.parametrize(
    "source",
    [
        "from recaudit import run_audit",
        "from recaudit import audit",
        "import recaudit.audit.stage",
        "def f():\n    from recaudit.audit.stage import run_audit",
    ],
)
def test_every_form_of_import_is_found(source):
    assert find_imported_packages(source) == {"audit"}


def test_imports_point_down_and_no_stage_imports_another():
    violations = [
        (str(path.relative_to(PACKAGE)), target)
        for path in PACKAGE.glob("*/**/*.py")
        for package in path.relative_to(PACKAGE).parts[:1]
        for target in find_imported_packages(path.read_text()) - {package}
        if DEPTH.get(target, len(LAYERS)) <= DEPTH[package]
    ]
    assert violations == []


def test_every_public_function_and_class_has_a_docstring_in_its_source():
    # `__doc__` proves nothing: a dataclass generates one from its signature.
    values = [getattr(recaudit, name) for name in recaudit.__all__]
    undocumented = [
        value.__name__
        for value in values
        if callable(value) and not ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])
    ]
    assert undocumented == []
