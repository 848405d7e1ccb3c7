"""Copies of episodes' environments, for reward functions that read TRL's `environments`.

An environment lives in its episode's process, and a reward function runs in another.
"""

import base64
import pickle
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any


def take(environment: object, load_class: Callable[[], Any] | None) -> str:
    """One that holds a connection or the like is reduced to its other attributes."""
    if not (packed := _pack(environment)):
        kept = {name: x for name, x in getattr(environment, "__dict__", {}).items() if _pack(x)}
        packed = _pack(SimpleNamespace(**kept))
    return base64.b64encode(pickle.dumps((load_class, packed))).decode()


def restore(snapshot: str) -> Any:
    load_class, packed = pickle.loads(base64.b64decode(snapshot))
    if load_class:  # The pickle may refer to the module that defines it.
        load_class()
    return pickle.loads(packed)


def _pack(value: Any) -> bytes:
    import cloudpickle

    with suppress(Exception):  # Any object's __reduce__ may refuse in its own way.
        return bytes(cloudpickle.dumps(value))
    return b""
