"""A recipe's values by dotted key: checked, with defaults, and aware of what is switched off."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

from samestep._errors import InputError
from samestep._recipe import conditions, keys
from samestep._recipe.document import Document, inherit
from samestep._recipe.interpolation import Interpolator, nest
from samestep._recipe.keys import ENTRIES, HONOURED, IGNORED, REFUSED, join, lineage, listed_as
from samestep._recipe.kinds import convert


class Settings:
    """A key is switched off by its declared `ignored_if`, or by code that calls `switch_off`."""

    def __init__(self, document: Document) -> None:
        self._document, self.objective = document, document.objective
        self._defaults = {key: entry.default for key, entry in HONOURED.items()}
        self._defaults["checkpointing.checkpoint_dir"] = f"results/{document.path.stem}"
        # A recipe may refer to a refused feature's switch too, as in ${policy.draft.enabled}.
        off_values = {key: off[0] for key, (_, off) in REFUSED.items() if off}
        sizes = {key: 1 for key, entry in ENTRIES.items() if entry.one_when_unset}
        self._interpolator = Interpolator(document, off_values | self._defaults | sizes)
        self._off: dict[str, str] = {}  # Key or section -> why it has no effect.
        self._declared_off: dict[str, str | None] = {}  # The same for `ignored_if`, as a cache.
        self._unread = {key: e.unread_if[0] for key, e in ENTRIES.items() if e.unread_if}
        self.facts: dict[str, bool] = {}
        self._entries: set[str] = set()  # Keys that `itemise` or `pass_on` found.
        self.sources: dict[str, list[str]] = {}  # Neutral key -> the keys that stand in for it.
        self.tree = self._interpolator.user_tree()
        self.given = dict(self._flatten("", self.tree))  # What the user set, unchecked.

    def __getitem__(self, key: str) -> Any:
        """The value in effect. A key that is switched off has its default."""
        if key in self.sources:
            values = [self[source] for source in self.sources[key]]
            return values if len(values) > 1 else values[0]
        listed = listed_as(key)
        if key in self.given and not self.why_off(key):
            value = self.given[key]
        else:
            value = self._interpolator.default(deepcopy(self._defaults[listed]))
        return self.convert(key, HONOURED[listed].type, value)

    def get(self, key: str) -> Any:
        """Also takes a key that is not honoured, whose value is unchecked and has no default."""
        if key in HONOURED:
            return self[key]
        return None if self.why_off(key) else self.given.get(key)

    def record(self, key: str, value: Any) -> None:
        """Sets a key as if the user had, so that the resolved recipe keeps it."""
        self.tree = inherit(self.tree, nest({key: value}))
        self.given[key] = value

    def itemise(self, key: str) -> None:
        """Turns the entries of an ignored map into keys, which count unless switched off."""
        entries = {join(key, name): value for name, value in self.given.pop(key).items()}
        self.given |= entries
        self._entries |= {*entries}

    def learn(self, **facts: bool) -> None:
        """Takes facts that conditions mention, and starts to read the sections now in use."""
        assert facts.keys() <= conditions.FACTS.keys()
        self.facts |= facts
        for section, rule in list(self._unread.items()):
            is_used = conditions.holds(rule.condition, self) is False
            if is_used and not self.why_off(lineage(section)[1]):
                del self._unread[section]
                self.given = dict(self._flatten("", self.tree))
        self._declared_off.clear()

    def pass_on(self, section: str) -> None:
        """Accepts keys that are another program's, unless they look like misspellings of ours."""
        for key in self.given:
            parent, _, name = key.rpartition(".")
            if keys.is_within(parent, [section]) and not keys.similar(parent, name, 0.8):
                self._entries.add(key)

    def section(self, section: str) -> dict[str, Any]:
        return {name: self[join(section, name)] for name in keys.names_in(section)}

    def in_effect(self) -> dict[str, Any]:
        """Every honoured key that takes part in this run, with its value."""
        return {k: self[k] for k in HONOURED if not self.why_off(k) and k not in self.sources}

    def convert(self, key: str, kind: str, value: Any) -> Any:
        try:
            return convert(kind, value)
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def spelling(self, key: str) -> str:
        """The key as this recipe spells it."""
        return self.sources.get(key, [key])[0]

    def place(self, key: str) -> str:
        """Where the key is set, and its spelling there."""
        return self._document.place(self.spelling(key))

    def error(self, key: str, problem: str) -> InputError:
        return self._document.error(self.spelling(key), problem)

    def switch_off(self, reason: str, *keys_or_sections: str) -> None:
        self._off |= {key: reason for key in keys_or_sections if not self.why_off(key)}

    def why_off(self, key: str) -> str | None:
        """Why the key has no effect, if it has none. A section's `enabled` key stays in effect."""
        parts = [x for x in lineage(key) if key != f"{x}.enabled" or x in self._unread]
        reasons = chain(map(self._off.get, parts), map(self._why_declared_off, reversed(parts)))
        return next(filter(None, reasons), None)

    def ignored(self) -> dict[str, str]:
        """Why each key that has no effect has none. Raises for a key that is not known."""
        reasons = {key: self._why_ignored(key) for key in self.given}
        return {key: reason for key, reason in reasons.items() if reason}

    def check_given(self) -> None:
        """Checks the user's values first, so that no error names a default that refers to one."""
        for key in self.given:
            if key in HONOURED and not self.why_off(key):
                self.convert(key, HONOURED[key].type, self.given[key])

    def _why_declared_off(self, key: str) -> str | None:
        if key in self._unread:
            return self._unread[key].message
        if key in ENTRIES and key not in self._declared_off:
            self._declared_off[key] = None  # This lets a condition read the key's own value.
            for condition, reason, _ in ENTRIES[key].ignored_if:
                outcome = conditions.holds(condition, self)
                if outcome:
                    self._declared_off[key] = conditions.fill_in(reason, self)
                if outcome is not False:  # Later conditions wait until this one is decided.
                    break
        return self._declared_off.get(key)

    def _is_unread(self, key: str) -> bool:
        return keys.is_within(key, self._unread)

    def _why_ignored(self, key: str) -> str | None:
        if key in HONOURED and (self.given[key], HONOURED[key].default) == (None, None):
            return None  # Null is the same as leaving this key out.
        if listed_as(key) in keys.LEAVES or key in self._entries or self._is_unread(key):
            return self.why_off(key) or IGNORED.get(key)
        if key.endswith("._override_"):
            return "_override_ only works in a top-level section"
        section, name = keys.split_unknown(key)
        # Other tools' sections grow new keys, which are harmless where the section has no effect.
        reason = self.why_off(key) or IGNORED.get(join(section, "*"))
        is_checked = section in ENTRIES and ENTRIES[section].always_check_spelling
        if reason and not is_checked and keys.similar(section, name, 0.8) in (None, *self._unread):
            return reason
        unknown, guess = join(section, name), keys.suggest(section, name)
        place = unknown if unknown in self._document.places else key
        raise self.error(place, f"unknown key; did you mean {guess}?" if guess else "unknown key")

    def _flatten(self, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if key in keys.DATASET_LISTS and isinstance(value, list):
            value = dict(enumerate(value))
        is_read = not self._is_unread(key)
        if is_read and listed_as(key) in keys.SECTIONS:
            value = self.convert(key, "map|null", value) or {}
        elif listed_as(key) in keys.LEAVES or not (value and isinstance(value, dict)):
            yield key, value
            return
        names_are_ours = is_read and key in keys.SECTIONS and join(key, "*") not in IGNORED
        for name, child in value.items():
            if names_are_ours and "." in str(name):
                raise self.error(join(key, name), "in a file, write each part as a nested key")
            yield from self._flatten(join(key, name), child)
