"""A recipe as the user wrote it: YAML files, their inheritance, and where each key came from."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep._core.paths import expand_home
from samestep._errors import InputError
from samestep._files import read_text
from samestep._recipe.keys import join

Tree = dict[str, Any]

MAX_FILE_CHARS = 1 << 20
MAX_DEPTH = 32  # OmegaConf runs out of stack before 100.
MAX_REFERENCES_IN_A_VALUE = 256  # Its text is built before it can be measured.
_LIMITS = {"files": 128, "values": 50_000, "characters": 1 << 24, "references": 5_000}


class Budget:
    """Limits how far a recipe expands. A few lines of aliases or `${...}` can mean billions."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()

    def overdrawn_by(self, **amounts: int) -> str | None:
        """Spends these, and describes the first limit that is now passed."""
        self._spent.update(amounts)
        over = (name for name in amounts if self._spent[name] > _LIMITS[name])
        return next((f"the recipe expands to over {_LIMITS[name]:,} {name}" for name in over), None)


@dataclass
class Document:
    path: Path
    tree: Tree
    places: dict[str, str]  # Dotted key -> "file:line", or the override that set it.
    objective: str = "grpo"

    def place(self, key: str) -> str:
        return f"{self.places.get(key, self.path)}: {key}"

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place(key)}: {problem}")

    def blame(self, error: OmegaConfBaseException) -> InputError:
        key = str(error.full_key).replace("[", ".").replace("]", "")
        return self.error(key, str(error).partition("\n")[0])

    def typed_keys(self) -> set[str]:
        """Those that have a value, other than a reference to another key."""
        referring = {key for key, x in texts("", self.tree) if "${" in x and "oc.env" not in x}
        typed = {key for key, x in walk("", self.tree) if not isinstance(x, dict | list | None)}
        return typed - referring


def texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each string within `value`, by its dotted key."""
    return ((name, leaf) for name, leaf in walk(key, value) if isinstance(leaf, str))


def map_texts(key: str, value: Any, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {name: map_texts(join(key, name), x, change) for name, x in value.items()}
    if isinstance(value, list):
        return [map_texts(join(key, index), x, change) for index, x in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`value` and everything within it, by dotted key."""
    yield key, value
    if isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(join(key, name), member)


def merge(base: Any, top: Any, keeps: Callable[[Any, Any], bool]) -> Any:
    """Maps merge deeply. Anything else in `top` replaces, except where `keeps(base, top)`."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return base if keeps(base, top) else top
    return base | {k: merge(base[k], v, keeps) if k in base else v for k, v in top.items()}


def inherit(parent: Any, child: Any) -> Any:
    return merge(parent, child, keeps=lambda _, value: value == "???")


def read(path: Path) -> Document:
    """Reads a recipe and, through `defaults`, its parents."""
    budget = Budget()
    return with_parents(_parse(path, budget), budget)


def with_parents(document: Document, budget: Budget) -> Document:
    whole = _inherit_from_parents(document, (), budget)
    # Stacking also removes the `_override_` markers of a recipe that has no parents.
    whole.tree = _stack([whole]).tree
    return whole


def _inherit_from_parents(
    document: Document, children: tuple[Path, ...], budget: Budget
) -> Document:
    path = document.path
    if excess := budget.overdrawn_by(files=1):
        raise InputError(f"{children[0]}: defaults: {excess}; inherit from fewer")
    names = document.tree.pop("defaults", None)
    if names is None:
        return document
    chain = (*children, path.resolve())
    parents = []
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(name, str):
            raise document.error("defaults", "must be a path or a list of paths")
        parent = path.parent / expand_home(name)
        if not os.path.isfile(parent):  # noqa: PTH113 (Path's raises for a name that is too long)
            raise document.error("defaults", f"there is no file {parent}")
        if parent.resolve() in chain:
            cycle = " -> ".join(link.name for link in (*chain, parent))
            raise document.error("defaults", f"the recipes inherit in a cycle: {cycle}")
        parents.append(_inherit_from_parents(_parse(parent, budget), chain, budget))
    return _stack([*parents, document])


def _stack(documents: list[Document]) -> Document:
    """Merges documents, the later over the earlier."""
    whole = Document(documents[-1].path, {}, {})
    for document in documents:
        for name, section in document.tree.items():
            if isinstance(section, dict) and section.pop("_override_", False):
                whole.tree.pop(name, None)
        whole.tree = inherit(whole.tree, document.tree)
        whole.places |= document.places
    return whole


def _parse(path: Path, budget: Budget) -> Document:
    text = read_text(path, MAX_FILE_CHARS)
    document = Document(path, {}, {})
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return document
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: a recipe is a YAML map with sections such as `policy:`")
        _note_places(document, root, "", 1, budget)
        # OmegaConf's dialect of YAML, in which 1e-8 is a number.
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, [error.context and f"{error.context},", error.problem]))
        if odd := re.search(r"^ *[\t\xa0]|:\xa0", text, re.MULTILINE):  # Hard to see.
            odd_line = text.count("\n", 0, odd.start()) + 1
            problem += f"; replace the tab or no-break space on line {odd_line} with spaces"
        raise InputError(f"{path}:{line}: not valid YAML: {problem}") from None
    except OmegaConfBaseException as error:
        raise document.blame(error) from None
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path}: the recipe nests more than {MAX_DEPTH} deep") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: not valid YAML: remove {text[error.position]!r}"
        ) from None
    except Exception as error:  # A tag's constructor fails in its own way, as in `!!bool maybe`.
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not valid YAML: a value cannot be read: {cause}") from None
    document.tree = tree
    return document


def _note_places(
    document: Document, node: yaml.Node, section: str, depth: int, budget: Budget
) -> None:
    """Visits an alias each time that it is used, so this also measures what OmegaConf will copy."""
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(name.value, name, child) for name, child in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, child, child) for index, child in enumerate(node.value)]
    for name, start, child in children:
        place = f"{document.path}:{start.start_mark.line + 1}"
        if isinstance(name, list):
            raise InputError(f"{place}: a key must be a name; quote a value that starts with {{{{")
        key = join(section, name)
        if key in document.places and name != "<<":
            raise InputError(f"{place}: {key}: already set at {document.places[key]}; keep one")
        if excess := _excess(key, child, depth, budget):
            raise InputError(f"{place}: {excess}")
        document.places[key] = place
        _note_places(document, child, key, depth + 1, budget)


def _excess(key: str, node: yaml.Node, depth: int, budget: Budget) -> str | None:
    text = node.value if isinstance(node, yaml.ScalarNode) else ""
    if depth > MAX_DEPTH:
        return f"the recipe nests more than {MAX_DEPTH} deep"
    if text.count("${") > MAX_REFERENCES_IN_A_VALUE:
        return f"{key}: has more than {MAX_REFERENCES_IN_A_VALUE} references"
    return budget.overdrawn_by(values=1, characters=len(key) + len(text))
