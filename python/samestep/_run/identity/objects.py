"""A digest of a function that is passed as an object, and of all that it refers to.

Its pickle would not do: that holds file names, line numbers and the order of sets, which differ
each time that a notebook runs.
"""

import dis
import hashlib
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from samestep._core.paths import is_installed
from samestep._core.secrets import HIDDEN, is_secret_value, is_secret_variable, may_decide_rewards
from samestep._environments.pickling import CACHED, hinted_by
from samestep._run.identity.code import digest_own_module

_ATOMS = type(None), bool, int, float, complex, str, bytes, type(...)
# What Python and libraries add to a class, where it varies or says nothing about behaviour.
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|firstlineno|slotnames|doc|signature|pydantic_(?!fields__|decorators__).*)__"
    r"|_abc_impl"
)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator


# What an object's digest was before a run changed the object, by what it is now.
_before_run: dict[str, str] = {}


def digest_object(value: Any) -> str:
    digest = _Digester().digest(value)[:16]
    return _before_run.get(digest, digest)


@contextmanager
def overlooking_changes(values: list[Any]) -> Iterator[None]:
    """A function that counts its calls or keeps a cache is the same function after a run."""
    before = [*map(digest_object, values)]
    try:
        yield
    finally:
        for value, digest in zip(values, before, strict=True):
            with suppress(RuntimeError):  # A late thread is still changing it.
                _before_run[_Digester().digest(value)[:16]] = digest


class _Digester:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[str, Any]] = {}  # By id. Each is kept, so that no id is reused.
        self._secrets = {x for name, x in os.environ.items() if is_secret_variable(name) and x[7:]}

    def digest(self, value: Any) -> str:
        if type(value) in _ATOMS:
            is_secret = type(value) is str and value in self._secrets
            return _hash(HIDDEN if is_secret else value if type(value) is bytes else ascii(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = "cycle", value
            parts = [self.digest(part) for part in _parts_of(value)]
            in_order = sorted(parts) if isinstance(value, set | frozenset | dict) else parts
            self._seen[id(value)] = _hash(" ".join([type(value).__name__, *in_order])), value
        return self._seen[id(value)][0]


def _hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def _parts_of(value: Any) -> Any:
    if type(value) in (list, tuple, set, frozenset):
        return value
    if isinstance(value, dict):
        return [(name, _unless_secret(name, member)) for name, member in value.items()]
    if isinstance(value, ModuleType):
        return _module_parts(value.__name__)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if _is_importable(value):  # A worker reads it from its file.
        return value.__qualname__, *_module_parts(value.__module__)
    if isinstance(value, CACHED):
        return [value.__wrapped__]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        members = {name: x for name, x in vars(value).items() if not _BOOKKEEPING.fullmatch(name)}
        return value.__bases__, members, hinted_by(value)
    if isinstance(value, _GENERATORS):  # Its state differs in every process.
        return ()
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # Its pickle holds its address.
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), data
    return _pickled_parts(value)


def _unless_secret(name: object, value: Any) -> Any:
    if not (isinstance(name, str) and isinstance(value, str)) or may_decide_rewards(name):
        return value
    return HIDDEN if is_secret_value(name, value) else value


def _module_parts(name: str) -> tuple[str, dict[str, str]]:
    """Only a library's name is digested, so that upgrading it does not stop a run from resuming."""
    return name.partition(".")[0], digest_own_module(name)


def _is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == "__main__":
        return False
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    steps = [*_instructions(function.__code__)]
    names = dict.fromkeys(x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            used[name] = cell.cell_contents
    imported = [digest_own_module(x.argval) for x in steps if x.opname == "IMPORT_NAME"]
    hints = function.__annotations__, hinted_by(function)  # A tool's schema is made from them.
    return function.__code__, function.__defaults__, function.__kwdefaults__, used, imported, hints


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _pickled_parts(value: Any) -> Any:
    """What cloudpickle sends to the workers for it. A client, a lock or a connection counts by its
    class alone, since its state comes and goes."""
    import cloudpickle

    package = type(value).__module__.partition(".")[0]
    if package in ("asyncio", "threading"):
        return ()
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        if is_installed(package):
            cloudpickle.dumps(value)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # Each refuses in its own way.
        return ()
    if isinstance(reduced, str):
        return [reduced]
    return [[*part] if isinstance(part, Iterator) else part for part in reduced[1:]]
