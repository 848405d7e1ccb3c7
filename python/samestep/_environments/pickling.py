"""Sends a function or a class to another process as it is now, which cloudpickle alone does not.

That sends a script's or a notebook's code by value, but without the names in its postponed
annotations. It sends a module's code by name, so whatever was set in the module would be lost.
"""

import dataclasses
import functools
import io
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from samestep._core.paths import is_installed, is_library

CACHED = type(functools.cache(len))


def pack(code: Any) -> bytes:
    """Raises whatever an object that cannot be pickled raises."""
    pickler = _CodePickler(file := io.BytesIO())
    pickler.dump(code)
    while pickler.hinted:
        hinted, pickler.hinted = pickler.hinted, {}
        pickler.dump(hinted)
    pickler.dump({})
    return pickle.dumps((file.getvalue(), _states_of(pickler.modules)))


def unpack(packed: bytes) -> Any:
    stream, states = pickle.loads(packed)
    unpickler = pickle.Unpickler(io.BytesIO(stream))
    code = unpickler.load()
    while hinted := unpickler.load():
        # Annotations are looked up there. Where the code came from, it has these names already.
        vars(sys.modules["__main__"]).update(hinted | vars(sys.modules["__main__"]))
    for name, state in pickle.loads(states).items():
        if name in sys.modules:
            vars(sys.modules[name]).update(state)
    return code


def hinted_by(code: Any) -> dict[str, Any]:
    """What the annotations of a script's or a notebook's function or class name only as text."""
    if getattr(code, "__module__", None) != "__main__":
        return {}
    scope = getattr(code, "__globals__", vars(sys.modules["__main__"]))
    texts = (x for x in getattr(code, "__annotations__", {}).values() if isinstance(x, str))
    return {name: scope[name] for name in re.findall(r"\w+", " ".join(texts)) if name in scope}


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.hinted: dict[str, Any] = {}
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # It is compared by identity.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, CACHED) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FunctionType | type):
            self.hinted |= hinted_by(value)
        self.modules.add(_module_of(value))
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, FunctionType | type) else type(value)).__module__)


def _states_of(names: set[str]) -> bytes:
    """The data in the globals of the user's modules among these, and of those that they use."""
    states: dict[str, dict[str, Any]] = {}
    while names:
        module = sys.modules.get(name := names.pop())
        if module and _is_own(module) and name not in states:
            states[name] = dict(_data_in(module))
            names |= {*map(_module_of, vars(module).values())}
    return pickle.dumps(states)


def _is_own(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    is_plain = module.__name__ != "__main__" and "__path__" not in vars(module)
    return bool(file) and is_plain and not is_library(str(file))


def _data_in(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Importing the module makes the rest again, such as its clients and models."""
    for name, value in [*vars(module).items()]:
        if not (name.startswith("__") or callable(value)):
            with suppress(Exception):
                _DataPickler(io.BytesIO()).dump(value)
                yield name, value


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        package = _module_of(value).partition(".")[0]
        if package == "__main__" or (is_installed(package) and package != "numpy"):
            raise pickle.PicklingError
        return NotImplemented
