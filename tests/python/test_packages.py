"""The order of the Python packages: each imports only those below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "python"
BOTTOM_UP = [
    *("_core", "_errors", "_files", "_built_with", "_engine", "_native", "_processes", "_text"),
    *("_ranks", "_data_plane", "_models", "_data", "_logs", "_recipe", "_environments", "_server"),
    *("_run", "_api", "_commands", "rewards", "__init__", "__main__"),
]
MODULES = sorted((SOURCE / "samestep").rglob("*.py"))


def package_of(path):
    return path.relative_to(SOURCE).with_suffix("").parts[1]


def imported_names(path):
    """Wherever the import stands: inside a function, or under TYPE_CHECKING, too."""
    here = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), here)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_packages(path):
    for top, second, *_ in (f"{name}.".split(".") for name in imported_names(path)):
        if top == "samestep":
            yield second if second in BOTTOM_UP else "__init__"


def test_every_package_has_a_place_in_the_order():
    assert {package_of(path) for path in MODULES} <= {*BOTTOM_UP}


@pytest.mark.parametrize("package", sorted({package_of(path) for path in MODULES}))
def test_a_package_imports_only_packages_below_it(package):
    above = BOTTOM_UP[BOTTOM_UP.index(package) + 1 :]
    own = [path for path in MODULES if package_of(path) == package]
    assert [(path, name) for path in own for name in imported_packages(path) if name in above] == []


def test_every_package_says_its_job():
    openings = [path for path in MODULES if path.name == "__init__.py"]
    assert [path for path in openings if not ast.get_docstring(ast.parse(path.read_bytes()))] == []
