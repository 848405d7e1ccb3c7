"""Every key that a recipe may hold, read from the YAML files in this folder.

Each chapter file holds a title and an introduction, and then one entry for each key or section,
under its dotted name. `{a,b}` in a name stands for both. `Entry` lists what an entry may say:

    loss_fn.use_cispo:
      type: flag
      default: false
      needs: .token_level_loss is true
      help: Uses CISPO's objective.

A new key under `policy`, `grpo`, `loss_fn`, `data` or `checkpointing` reaches the engine without
any change to the Python code. Give it a default that keeps the old behaviour, because checkpoints
record only the keys that differ from their defaults. Then run `python tools/reference.py`.

These attributes declare rules. Each takes a condition (see conditions.py), a list of them, or a map
from conditions to the messages that replace the generated ones. In a condition, `it` is the key
itself, and a name that starts with a dot is in the key's own section.

    ignored_if   The key or section has no effect, so its value is not checked.
    unread_if    The same, and the section may hold anything at all.
    refused_if   The recipe is refused. This attribute needs a message.
    needs        The recipe is refused if the key is on and the condition does not hold.
    excludes     Takes keys, which may not be on together with this one.
    at_most      Takes a key, which this one may not exceed.
    repeats      Takes a key, which this one must equal if it is set.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from samestep._recipe import conditions, trl_names
from samestep._recipe.conditions import Rule

# In the order of the reference. A backend's key comes after the key that it stands for.
_CHAPTER_NAMES = (
    *("syntax", "model", "optimizer", "lora", "experts", "generation", "grpo", "loss"),
    *("objectives", "data", "environments", "gym", "asynchrony", "parallel", "outputs", "backends"),
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is ten times as fast.


@dataclass(frozen=True)
class Entry:
    """A key, or without a type a section or another program's key. Flags cover a whole section."""

    name: str
    heading: str  # The name as it is declared, with its braces.
    type: str = ""  # Kinds from kinds.py or literal words, separated by `|`.
    default: Any = None  # It may refer to other keys. A key without one may be null.
    help: str = ""
    if_unset: Any = None  # For the reference, where code computes the default.
    on_resume: str = ""  # For the reference, where `may_change` is not the whole story.
    may_change: bool = False  # Whether a resumed run may set it differently.
    null_is_default: bool = False  # Whether null equals the default when a run resumes.
    one_when_unset: bool = False  # ${...} reads it as 1. A default of 1 would count as a choice.
    to_engine: bool = True  # False if Python reads it, and the engine gets at most a translation.
    always_check_spelling: bool = False  # Refuses unknown keys even while the section is ignored.
    overridden_by: str = ""  # A key that defaults to this one, and wins if the two differ.
    # A backend's key takes the type of the key that one of these names, unless it has its own.
    spells: str = ""  # It gives that key its value, unless the recipe sets that key.
    feeds: str = ""  # Code reads it to work out that key's value.
    repeats: str = ""
    ignored_if: list[Rule] = field(default_factory=list)
    unread_if: list[Rule] = field(default_factory=list)
    refused_if: list[Rule] = field(default_factory=list)  # With `needs` and its like.

    @property
    def stands_for(self) -> str:
        return self.spells or self.feeds or self.repeats


class Chapter(NamedTuple):
    title: str
    intro: str
    entries: list[Entry]


class Feature(NamedTuple):
    name: str
    off_values: list[Any]


def join(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


def lineage(key: str) -> list[str]:
    """`a.b` gives `a.b`, `a` and the root, which is the empty string."""
    return [key, *lineage(key.rpartition(".")[0])] if key else [""]


def is_within(key: str, sections: Iterable[str]) -> bool:
    return not set(lineage(key)).isdisjoint(sections)


def _expand(pattern: str) -> list[str]:
    """`a.{b,c}` gives `a.b` and `a.c`."""
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    options = braces[1].split(",")
    return [key for option in options for key in _expand(pattern.replace(braces[0], option, 1))]


def _documents(name: str) -> list[Any]:
    text = files(__package__).joinpath(f"{name}.yaml").read_text("utf-8")
    return list(yaml.load_all(text, _LOADER))


def _entry(name: str, heading: str, declared: dict[str, Any], earlier: dict[str, Entry]) -> Entry:
    plain = {word: value for word, value in declared.items() if word not in conditions.ATTRIBUTES}
    entry = Entry(name, heading, repeats=declared.get("repeats", ""), **plain)
    kind = entry.type
    if entry.stands_for and not kind:
        kind = earlier[entry.stands_for].type.removesuffix("|null")
    if kind and "default" not in declared:
        kind = kind.removesuffix("|null") + "|null"
    rules: dict[str, Any] = conditions.read_rules(name, lineage(name)[1 if kind else 0], declared)
    return replace(entry, type=kind, **rules)


def _read_chapters() -> tuple[list[Chapter], dict[str, Entry]]:
    chapters, entries = [], dict[str, Entry]()
    for about, declarations in map(_documents, _CHAPTER_NAMES):
        chapters.append(Chapter(**about, entries=[]))
        for heading, declared in declarations.items():
            for name in _expand(heading):
                assert name not in entries, f"{name} is declared twice"
                entries[name] = _entry(name, heading, declared, entries)
                chapters[-1].entries.append(entries[name])
    return chapters, entries


def _rows(sections: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for heading, names in sections.items():
        row = dict.fromkeys(names.split()) if isinstance(names, str) else names
        for section in _expand(heading):
            yield from ((join(section, name), entry) for name, entry in row.items())


CHAPTERS, ENTRIES = _read_chapters()
HONOURED = {key: entry for key, entry in ENTRIES.items() if entry.type}

_LACKING, _REASONS = *_documents("refused"), *_documents("ignored")
REFUSED = {
    key: Feature(name, off_values or [])
    for name, sections in _LACKING["refused"].items()
    for key, off_values in _rows(sections)
}
ALGORITHMS = {name: kind for kind, names in _LACKING["algorithms"].items() for name in names}
MEDIA: dict[str, str] = _LACKING["media"]
IGNORED = {key: why for why, sections in _REASONS.items() for key, _ in _rows(sections)}

DATASET_LISTS = ("data.train", "data.validation")
LEAVES = {*HONOURED, *REFUSED, *IGNORED, *ALGORITHMS}
SECTIONS = {section for key in LEAVES for section in lineage(key)[1:]} | {*DATASET_LISTS}


def spellings_of(key: str) -> list[str]:
    return [name for name, entry in HONOURED.items() if entry.spells == key]


def feeding(key: str) -> list[str]:
    return [name for name, entry in HONOURED.items() if entry.feeds == key]


def listed_as(key: str) -> str:
    """The name under which the table lists `key`: every dataset has the keys of `data.default`."""
    return re.sub(r"^data\.(train|validation)(\.\d+)?(?=\.|$)", "data.default", key)


def names_in(section: str) -> list[str]:
    """The honoured keys directly inside `section`."""
    parts = (key.rpartition(".") for key in HONOURED)
    return [name for parent, _, name in parts if parent == section]


def split_unknown(key: str) -> tuple[str, str]:
    """The deepest known section of an unknown key, and the name that is unknown within it."""
    section = next(parent for parent in lineage(key)[1:] if listed_as(parent) in SECTIONS)
    return section, key.removeprefix(section).lstrip(".").partition(".")[0]


def similar(section: str, name: str, cutoff: float) -> str | None:
    """The key of `section` that is spelt most like `name`."""
    known, listed = (key.rpartition(".") for key in LEAVES | SECTIONS), listed_as(section)
    siblings = sorted(last for parent, _, last in known if parent == listed)
    matches = get_close_matches(name.lower(), siblings, 1, cutoff)
    return join(section, matches[0]) if matches else None


def suggest(section: str, name: str) -> str | None:
    """A close spelling, else TRL's name or one in another section, else a looser spelling."""
    alike = (key for key in (*HONOURED, *REFUSED) if key.endswith(f".{name}"))
    elsewhere = trl_names.KEYS.get(name) or next(alike, None)
    return similar(section, name, 0.8) or elsewhere or similar(section, name, 0.6)
