"""Finds the values of a recipe that must not be written or shown, and what stands in for them.

A secret is hidden, and may be rotated. Other text that the environment gives to users' code or to
Gym might be a secret too, so it is hidden as well, but a resumed run compares its digest.
"""

import hashlib
import os
import re
from typing import Any

from samestep._core import secrets as _secrets
from samestep._recipe import keys
from samestep._recipe.document import Tree, map_texts, texts
from samestep._recipe.interpolation import escape

_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*(['"]?)(\w+)\1""")
_PLAIN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false|null|", re.IGNORECASE)
_FREE_KINDS = {"any", "map", "options"}
# Stands for a variable's value within a text. No escaping alters it.
_MARK = "\ue002{}\ue003"
_MARKS = re.compile(_MARK.format(r"(\w+)"))


class Secrets:
    def __init__(self, written: Tree) -> None:
        self._written = dict(texts("", written))
        self._is_secret: dict[str, bool] = {}  # For each variable that is hidden.
        self._marked: dict[str, str] = {}  # Each value that holds one, with marks in their place.
        self._decoded: dict[str, bool] = {}  # Each piece that oc.decode made: whether it is secret.
        for key, text in self._written.items():
            for _, variable in _REFERENCE.findall(text):
                self._consider(variable, key)
            if _is_typed_secret(key, text) and "${" not in text:
                _secrets.remember(text)

    def trace(self, evaluated: Tree) -> None:
        """Finds the variables' values wherever references have carried them."""
        if not self._is_secret:
            return
        marks = {os.environ[variable]: _MARK.format(variable) for variable in self._is_secret}
        values = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
        for key, text in texts("", evaluated):
            if text != self._written.get(key) and values.search(text):
                self._marked[text] = values.sub(lambda found: marks[found[0]], text)
            elif variables := self._decoded_into(key):
                self._decoded[text] = any(self._is_secret[each] for each in variables)
                if self._decoded[text]:
                    _secrets.remember(text)

    def _decoded_into(self, key: str) -> list[str]:
        """The hidden variables that a key at or above this one parses."""
        written = " ".join(self._written.get(part, "") for part in keys.lineage(key))
        found = _REFERENCE.findall(written) if "oc.decode" in written else []
        return [variable for _, variable in found if variable in self._is_secret]

    def for_display(self, tree: Tree) -> Tree:
        """Hides the secrets, leaving a recipe that reads the same variables again."""

        def show(key: str, text: str) -> str:
            if text in self._marked:
                return _MARKS.sub(r"${oc.env:\1}", escape(self._marked[text]))
            if text in self._decoded or _is_typed_secret(key, text):
                return _secrets.TYPED
            return escape(_secrets.without_logins(text))

        shown: Tree = map_texts("", tree, show)
        return shown

    def for_identity(self, values: dict[str, Any]) -> dict[str, Any]:
        def mention(found: re.Match[str]) -> str:
            variable = found[1]
            if self._is_secret[variable]:
                return _secrets.HIDDEN
            return _digest(os.environ[variable])

        def compare(key: str, text: str) -> str:
            if text in self._marked:
                return _MARKS.sub(mention, self._marked[text])
            if text in self._decoded:
                return _secrets.HIDDEN if self._decoded[text] else _digest(text)
            if _secrets.may_decide_rewards(_name_of(key)):
                return _digest(text)
            return _secrets.HIDDEN if _is_typed_secret(key, text) else _secrets.without_logins(text)

        return {key: map_texts(key, value, compare) for key, value in values.items()}

    def _consider(self, variable: str, key: str) -> None:
        value, name = os.environ.get(variable), _name_of(key)
        if not value:
            return
        kind = _kind_of(key)
        if kind is None:
            is_secret = (
                _secrets.is_secret_variable(variable)
                or _secrets.is_secret_variable(name)
                or _secrets.looks_like_credential(value)
            )
            is_hidden = is_secret or not _PLAIN.fullmatch(value)
            # A short number, as in PASS_THRESHOLD, stays hidden but may not change on resume.
            is_setting = _PLAIN.fullmatch(value) and len(value) < 8
            is_secret &= not is_setting and not _secrets.may_decide_rewards(name)
        else:  # We know what the key is for. Numbers and columns' names are no secrets.
            is_text = "text" in kind or "url" in kind
            is_hidden = is_secret = (
                is_text and not name.endswith("put_key") and _secrets.is_secret_variable(variable)
            )
        if is_hidden:
            self._is_secret[variable] = is_secret or self._is_secret.get(variable, False)
        if is_secret:
            _secrets.remember(value)


def _kind_of(key: str) -> str | None:
    """None if the value is for someone else's code."""
    for part in keys.lineage(keys.listed_as(key)):
        if entry := keys.HONOURED.get(part):
            return entry.type if _FREE_KINDS.isdisjoint(entry.type.split("|")) else None
    return None


def _name_of(key: str) -> str:
    """A list's items go by the list's name."""
    return re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2]


def _is_typed_secret(key: str, text: str) -> bool:
    name = _name_of(key)
    if ".env_vars." in key:
        return _secrets.is_secret_variable(name) or _secrets.looks_like_credential(text)
    return _secrets.is_secret_value(name, text) and _kind_of(key) is None


def _digest(text: str) -> str:
    """Uses a slow hash, so that a password cannot be guessed from the digest."""
    digest = hashlib.scrypt(os.fsencode(text), salt=b"samestep", n=1 << 14, r=8, p=1, dklen=4)
    return f"(hidden, {digest.hex()})"
