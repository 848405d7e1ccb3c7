"""Reads values from users, recipes and other programs, whose shape cannot be relied on."""

from functools import partial
from typing import Any


def dig(value: Any, *names: str) -> Any:
    """A member of nested maps, or None if it is missing or something on the way is not a map."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one text or function, or several, or none."""
    return [value] if isinstance(value, str) or callable(value) else [*(value or ())]


def name_of(code: Any) -> str:
    """The bare name of a function, a class, a callable object, or a text such as file.py:name."""
    while isinstance(code, partial):
        code = code.func
    own = code if isinstance(code, str) else getattr(code, "__name__", None)
    return str(own or type(code).__name__).rpartition(":")[2].strip("<>")
