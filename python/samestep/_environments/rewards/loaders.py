"""Carries a function or a class to the workers. Only they run the user's modules."""

import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from samestep._core.paths import Locate
from samestep._errors import InputError


class Loader(NamedTuple):
    name: str
    load: Callable[[], Any]  # Picklable; returns the function.


def loader_for(code: Any, key: str, locate: Locate) -> Loader:
    """`code` is a function, "file.py:name" or "module:name". `key` is the recipe's, for errors."""
    if callable(code):
        return _by_value(code)
    place, _, name = str(code).rpartition(":")
    if not place or not name:
        raise InputError(f"{key}: write {code!r} as file.py:name or module:name.")
    if not place.endswith(".py"):
        folder = folder_of_module(place, locate)
        return Loader(code, functools.partial(_from_module, place, folder, name))
    path = locate(place)
    if path is None or not path.is_file():
        raise InputError(f"{key}: there is no file {place}. Check the path.")
    # Read once, so that an edit during the run cannot reach a worker that replaces another.
    return Loader(code, functools.partial(_from_file, path.absolute(), path.read_bytes(), name))


def folder_of_module(module: str, locate: Locate) -> Path | None:
    """The folder to import from, if the module lies beside the recipe and is not installed."""
    package = module.partition(".")[0]
    nearby = locate(f"{package}.py") or locate(package)
    return nearby and nearby.absolute().parent


def _by_value(function: Any) -> Loader:
    import cloudpickle

    name = getattr(function, "__name__", type(function).__name__)
    if code := getattr(function, "__code__", None):
        name += f" ({Path(code.co_filename).name}, line {code.co_firstlineno})"
    try:
        return Loader(name, functools.partial(pickle.loads, cloudpickle.dumps(function)))
    except Exception as error:
        raise InputError(
            f"The reward {name} cannot be sent to a worker process: {error}. "
            "Create that object inside the function, or name the function as file.py:name."
        ) from error


def _from_module(module: str, folder: Path | None, name: str) -> Any:
    if folder is not None:
        sys.path.insert(0, str(folder))
    return getattr(importlib.import_module(module), name)


def _from_file(path: Path, source: bytes, name: str) -> Any:
    return getattr(_run_file(path, source), name)


@functools.cache  # Functions from one file share its globals.
def _run_file(path: Path, source: bytes) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)  # Dataclasses and pickle look themselves up there.
    exec(compile(source, path, "exec"), module.__dict__)
    return module
