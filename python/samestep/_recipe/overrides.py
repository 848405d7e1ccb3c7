"""Overrides: text in Hydra's grammar, as on the command line, or a key and its value."""

from copy import deepcopy
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from samestep._errors import InputError
from samestep._recipe.document import MAX_DEPTH, Document, inherit, walk
from samestep._recipe.keys import HONOURED, join


def apply(document: Document, text: str) -> None:
    """Applies one override. Unlike in Hydra, `a.b=c` may name a key that the recipe leaves out."""
    place = f"override {text!r}"
    try:
        override = _parse(text)
        _edit(document.tree, override)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    document.places |= {key: place for key, _ in walk(override.key_or_group, override.value())}


def assign(document: Document, key: str, value: Any, place: str) -> None:
    """Sets a dotted key. A map is merged into the one that is there."""
    try:
        holder, slot = _find(document.tree, key)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    holder[slot] = inherit(_get(holder, slot), value) if isinstance(value, dict) else value
    document.places |= {name: place for name, _ in walk(key, value)}


def _parse(text: str) -> Override:
    quoting = "quote a value that holds commas, brackets or other symbols: \"key='a,b'\""
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError):
        raise ValueError(f"write key=value, +key=value, ++key=value or ~key; {quoting}") from None
    if override.is_sweep_override():
        raise ValueError(f"sweeps are not supported; write a list as [a,b], or {quoting}")
    if override.package is not None:
        raise ValueError("Hydra's @packages are not supported")
    if any(key.count(".") >= MAX_DEPTH for key, _ in walk(override.key_or_group, override.value())):
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    return override


def _edit(tree: dict[str, Any], override: Override) -> None:
    key, value = override.key_or_group, override.value()
    holder, slot = _find(tree, key)
    old = _get(holder, slot)
    if override.is_delete():
        if isinstance(holder, dict) and slot not in holder:
            raise ValueError(f"the recipe does not set {key}, so it cannot be deleted")
        if value is not None and value != old:
            raise ValueError(f"{key} is {old!r}, not {value!r}")
        del holder[slot]
    elif override.is_add() and old not in (None, "???") and not isinstance(value, dict | list):
        raise ValueError(f"the recipe already sets {key}; drop the + to change it")
    else:
        holder[slot] = inherit(old, value) if isinstance(value, dict) else value


def _find(tree: dict[str, Any], key: str) -> tuple[Any, Any]:
    """The map or list that holds `key`, made if need be, and the key's name or index in it."""
    *sections, last = key.split(".")
    holder, path = tree, ""
    for name in sections:
        slot, path = _slot(holder, name, path), join(path, name)
        if _get(holder, slot) in (None, "???"):
            built_in = HONOURED[path].default if path in HONOURED else None
            holder[slot] = deepcopy(built_in) if isinstance(built_in, list) else {}
        holder = holder[slot]
    return holder, _slot(holder, last, path)


def _slot(holder: Any, name: str, path: str) -> Any:
    if isinstance(holder, dict):
        return name
    if not isinstance(holder, list):
        raise ValueError(f"{path} is {holder!r}, which has no keys; override it whole")
    if not (name.isdecimal() and int(name) < len(holder)):
        raise ValueError(f"{path} is a list of {len(holder)}; name an item, as in {path}.0")
    return int(name)


def _get(holder: Any, slot: Any) -> Any:
    return holder.get(slot) if isinstance(holder, dict) else holder[slot]
