"""Carries a function or a class to the process that is to run it, without loading it here."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from samestep._core.paths import LIBRARIES, Locate, is_library
from samestep._core.values import name_of
from samestep._environments.pickling import pack, unpack
from samestep._errors import InputError


class Loader(NamedTuple):
    name: str
    load: Callable[[], Any]  # Returns the function.
    own_name: str  # Without its place.
    why_local: str = ""  # Why `load` cannot be pickled, so that the function has to run here.

    def describe_local(self) -> str:
        return (
            f"{self.name} uses an object that cannot be sent to a worker process "
            f"({self.why_local}), so it runs in this process, on a thread."
        )


def loader_for(code: Any, key: str, locate: Locate) -> Loader:
    """`code` is a function, "file.py:name" or "module:name". `key` is the recipe's, for errors."""
    if callable(code):
        return _by_value(code)
    place, _, name = str(code).rpartition(":")
    if not place or not name:
        raise InputError(f"{key}: write {code!r} as file.py:name or module:name.")
    if not place.endswith(".py"):
        folder = folder_of_module(place, locate)
        return Loader(code, functools.partial(_from_module, place, folder, name), name)
    path = locate(place)
    if path is None or not path.is_file():
        raise InputError(f"{key}: there is no file {place}. Check the path.")
    # Read once, so that an edit during the run cannot reach a worker that replaces another.
    load = functools.partial(_from_file, path.absolute(), path.read_bytes(), name)
    return Loader(code, load, name)


def folder_of_module(module: str, locate: Locate) -> Path | None:
    """The folder to import from, if the module lies beside the recipe and is not installed."""
    package = module.partition(".")[0]
    nearby = locate(f"{package}.py") or locate(package)
    return nearby and nearby.absolute().parent


def _by_value(function: Any) -> Loader:
    name = own_name = name_of(function)
    if code := getattr(function, "__code__", None):
        name += f" ({Path(code.co_filename).name}, line {code.co_firstlineno})"
    try:
        return Loader(name, functools.partial(unpack, pack(function)), own_name)
    except Exception as error:  # It refers to a client, a lock or an open file.
        return Loader(name, lambda: function, own_name, str(error) or repr(error))


def load_afresh(loader: Loader) -> Any:
    """For code that is named, and runs in this process. A notebook's next run may follow an edit,
    so the user's modules that it imports are forgotten again."""
    imported = set(sys.modules)
    try:
        return loader.load()
    finally:
        _run_file.cache_clear()
        for name in set(sys.modules) - imported:
            if not is_library(getattr(sys.modules[name], "__file__", None) or LIBRARIES[0]):
                del sys.modules[name]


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
