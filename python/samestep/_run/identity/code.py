"""Digests of users' Python files, and of the files of theirs that those import. None is run."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from samestep._core.paths import is_library

_MOST_FILES = 200  # Nearest first. More would mean a library that is installed from source.
_OWN_PACKAGE = Path(__file__).parents[2]


def digest_file(path: Path) -> dict[str, str]:
    """Digests a file and the files that it imports, ignoring comments and formatting."""
    return _digest_all({path.name: path}, path.parent, package=None)


def digest_module(name: str, folder: Path | None = None) -> dict[str, str]:
    """`folder` is searched first. Of an installed package, only its own files count."""
    files = {label: p for label, p in _find(name, folder) if not p.is_relative_to(_OWN_PACKAGE)}
    return _digest_all(files, folder, package=name.partition(".")[0])


def digest_own_module(name: str) -> dict[str, str]:
    """Digests a module of the user's. A library's module gives an empty result."""
    files = {label: path for label, path in _find(name, None) if not is_library(path)}
    return _digest_all(files, None, package=None)


def digest_source(path: Path) -> str:
    """Digests that file alone, without its imports."""
    return _digest_tree(_parse(path))


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest_all(files: dict[str, Path], folder: Path | None, package: str | None) -> dict[str, str]:
    digests: dict[str, str] = {}
    waiting = [*files.items()]
    while waiting and len(digests) < _MOST_FILES:
        label, path = waiting.pop(0)
        if label in digests:
            continue
        tree = _parse(path)
        digests[label] = _digest_tree(tree)
        for name in _imports(tree, label):
            is_own = name.partition(".")[0] == package
            waiting += [each for each in _find(name, folder) if is_own or not is_library(each[1])]
    return digests


def _parse(path: Path) -> ast.AST:
    source = path.read_bytes()
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # It may never be imported.
        return ast.Constant(source)


def _digest_tree(tree: ast.AST) -> str:
    """Unlike ast.dump, this leaves out the empty fields that each version of Python adds."""
    outline: list[Any] = []
    for node in ast.walk(tree):
        outline.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            if value is not None and value != []:
                members = value if isinstance(value, list) else [value]
                outline.append([field, *(... if isinstance(x, ast.AST) else x for x in members)])
    return digest_bytes(repr(outline).encode())


def _imports(tree: ast.AST, label: str) -> Iterator[str]:
    """The full names of the modules that it may import, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = label.split("/")[: -node.level] if node.level else []
            module = [*parents, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)


def _find(name: str, folder: Path | None) -> Iterator[tuple[str, Path]]:
    """The files that importing `name` would run, each with its path from the top package on."""
    top, *below = name.split(".")
    spec = PathFinder.find_spec(top, [str(folder)]) if folder else None
    if spec is None or spec.origin is None:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top) or spec
    if spec is None:
        return
    if spec.submodule_search_locations is None and (spec.origin or "").endswith(".py"):
        yield f"{top}.py", Path(str(spec.origin))
    for root in map(Path, spec.submodule_search_locations or ()):
        for depth in range(len(below) + 1):
            stem = Path(*below[:depth])
            for file in (stem / "__init__.py", Path(f"{stem}.py")):
                if (root / file).is_file():
                    yield f"{top}/{file}", root / file
