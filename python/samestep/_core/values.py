"""Reads values from users, recipes and other programs, whose shape cannot be relied on."""

from typing import Any


def dig(value: Any, *names: str) -> Any:
    """A member of nested maps, or None if it is missing or something on the way is not a map."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one text or function, or several, or none."""
    return [value] if isinstance(value, str) or callable(value) else [*(value or ())]
