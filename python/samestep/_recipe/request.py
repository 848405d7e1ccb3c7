"""A recipe as a caller gives it: a file or a dict, with overrides and keywords on top."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samestep._errors import InputError
from samestep._recipe import document, overrides
from samestep._recipe.document import Budget, Document
from samestep._recipe.keywords import Keywords
from samestep._recipe.objects import Objects

Source = str | os.PathLike[str] | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any] | None

_UNNAMED = Path("run")  # Stands for the file of a recipe that has none, in the working folder.


class Request(NamedTuple):
    written: Document
    objects: Objects
    reward_keys: dict[str, Any]  # For each environment that takes reward functions.
    has_agent: bool  # Whether keywords gave tools or an environment, for every dataset.


def read(source: Source, changes: Overrides, given: Mapping[str, Any], evaluating: bool) -> Request:
    objects = Objects()
    written = _read_source(source, objects, has_keywords=given.get("data") is not None)
    keywords = Keywords(written, given, objects, evaluating)
    keywords.make_room()
    if isinstance(changes, Mapping):
        _assign_all(written, changes, objects, "overrides")
    else:
        for text in [changes] if isinstance(changes, str) else changes or ():
            if not isinstance(text, str):
                raise InputError('overrides is a list of texts such as "grpo.seed=1", or a dict.')
            overrides.apply(written, text)
    reward_keys = keywords.apply(has_recipe=bool(source))
    return Request(written, objects, reward_keys, keywords.has_agent)


def _read_source(source: Source, objects: Objects, has_keywords: bool) -> Document:
    if isinstance(source, str | os.PathLike):
        if has_keywords and not os.path.isfile(source):  # noqa: PTH113 (Path's may raise)
            raise InputError(f"There is no recipe file {source}. If it is a model, write model=.")
        return document.read(Path(source))
    if not isinstance(source, Mapping | None):
        raise InputError(f"The recipe is a path or a dict, not a {type(source).__name__}.")
    written = Document(_UNNAMED, {}, {})
    _assign_all(written, source or {}, objects, "recipe")
    return document.with_parents(written, Budget())


def _assign_all(written: Document, values: Mapping[str, Any], objects: Objects, place: str) -> None:
    for key, value in values.items():
        overrides.assign(written, str(key), objects.as_plain(str(key), value, place), place)
