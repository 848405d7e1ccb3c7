"""Copies of episodes' environments, for reward functions that read TRL's `environments`.

An environment lives in its episode's process, and a reward function runs in another.
"""

import base64
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle


def take(environment: object, load_class: Callable[[], Any] | None) -> str:
    """Leaves out the attributes that cannot be pickled, and the class if that cannot."""
    state: Any = object.__getstate__(environment)
    own, slots = state if isinstance(state, tuple) else (state, None)
    attributes = {name: _pack(x) for name, x in ((own or {}) | (slots or {})).items()}
    parts = load_class, _pack(type(environment)), attributes
    return base64.b64encode(pickle.dumps(parts)).decode()


class Environments(Sequence[Any]):
    """They are restored on first use, since a function with **kwargs may never read them."""

    def __init__(self, snapshots: Sequence[str]) -> None:
        self._snapshots = snapshots

    def __len__(self) -> int:
        return len(self._snapshots)

    def __getitem__(self, index: Any) -> Any:
        return self._restored[index]

    @cached_property
    def _restored(self) -> list[Any]:
        return [*map(_restore, self._snapshots)]


def _restore(snapshot: str) -> Any:
    load_class, packed_class, attributes = pickle.loads(base64.b64decode(snapshot))
    if load_class:  # The pickles may refer to the module that defines it.
        load_class()
    kind: Any = pickle.loads(packed_class) if packed_class else type("Environment", (), {})
    if hasattr(kind, "__del__"):  # What it would clean up is the original's.
        kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
    copy = kind.__new__(kind)
    for name, packed in attributes.items():
        with suppress(Exception):  # Reading it then raises an AttributeError, which names it.
            object.__setattr__(copy, name, pickle.loads(packed))
    return copy


def _pack(value: Any) -> bytes:
    with suppress(Exception):  # Any object's __reduce__ may refuse in its own way.
        return bytes(cloudpickle.dumps(value))
    return b""
