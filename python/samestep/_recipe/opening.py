"""Loads a recipe for a command: sets its variables, and fits a default length to the model."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from samestep._core.secrets import remember_variables
from samestep._core.values import dig
from samestep._errors import InputError
from samestep._models.hub import find_shape, read_json
from samestep._recipe import Overrides, Recipe, Source, load, variables
from samestep._recipe.kinds import convert
from samestep._recipe.lengths import REPLY


@contextmanager
def open_recipe(source: Source, overrides: Overrides, **options: Any) -> Iterator[Recipe]:
    """Takes the arguments of `load`. Enter it before anything imports torch or starts a process."""
    recipe = load(source, overrides, **options)
    with variables.exported(recipe.variables):
        remember_variables()
        context = _context_of(recipe) if recipe.length_is_derived else None
        if context and context < recipe.engine["policy"]["max_total_sequence_length"]:
            fitted = load(source, overrides, context=context, **options)
            recipe = replace(fitted, notices=fitted.notices + _describe_limit(recipe, context))
        yield recipe


def _context_of(recipe: Recipe) -> int | None:
    with suppress(InputError, ValueError, TypeError, KeyError):  # Opening the model will say why.
        config = read_json(find_shape(recipe.model_name, recipe.locate).folder / "config.json")
        overrides = recipe.engine["policy"]["hf_config_overrides"]
        for settings in (dig(config, "text_config"), overrides, dig(overrides, "text_config")):
            config |= settings or {}
        return int(convert("count", config["max_position_embeddings"]))
    return None


def _describe_limit(wanted: Recipe, context: int) -> list[str]:
    """Shorter replies get a notice once the prompts are known, if any prompt leaves too little."""
    policy = wanted.engine["policy"]
    if not context <= policy["generation"]["max_new_tokens"] < policy["max_total_sequence_length"]:
        return []
    return [
        f"The model's max_position_embeddings is {context:,}, so samples end there, prompt "
        f"included, and short of {REPLY}."
    ]
