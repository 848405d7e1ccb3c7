"""Samples from a recipe's policy and scores the samples, without training."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from samestep._errors import InputError
from samestep._recipe import Recipe
from samestep._recipe.opening import open_recipe
from samestep._run.preparation import PreparedRun, checkpoint_dir, on_ranks, raise_if_signalled

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks


def evaluate(path: str, overrides: list[str]) -> dict[str, Any] | None:
    """Returns the figures on rank 0, and None on the other ranks."""
    with open_recipe(path, overrides, evaluating=True) as recipe:
        found, rank = on_ranks(recipe, partial(_lead, recipe), owns_process=True)
    return None if rank else found


def _lead(recipe: Recipe, ranks: "Ranks | None") -> dict[str, Any]:
    if not recipe.env_names:
        raise InputError("No dataset has an env_name, so there is no reward to measure. Name one.")
    recipe = replace(recipe, engine=recipe.engine | {"teacher": None})
    with ExitStack() as stack:
        prepared = PreparedRun(stack, recipe, ranks)
        arguments = prepared.share_config(prepared.fetch_weights() | {"samples_only": True}, None)

        from samestep._native import engine

        prepared.progress.say(f"Evaluating {recipe.model_name}.{_point_to_checkpoint(recipe)}")
        prepared.progress.begin(0, 0)
        found, signal = engine.evaluate(*arguments, prepared.text, ranks, prepared.router.service)
        raise_if_signalled(signal)
        if not found["pass_at_k"]:
            prepared.progress.say(_explain_no_passes(found["functions"]))
        split = "validation" if prepared.splits.validation else "train"
        rows = len(prepared.splits.validation or prepared.splits.train)
        return {"model": recipe.model_name, "split": split, "prompts_in_split": rows, **found}


def _point_to_checkpoint(recipe: Recipe) -> str:
    """Whoever has just trained may expect the trained model to be the one evaluated."""
    saved = [*checkpoint_dir(recipe).glob("step_*/model")]
    own = recipe.locate(recipe.model_name)
    if not saved or (own and any(own.resolve().is_relative_to(path.parent) for path in saved)):
        return ""
    newest = max(saved, key=lambda path: (len(path.parent.name), path))
    return f" For the trained model, add policy.model_name={newest}"


def _explain_no_passes(functions: dict[str, Any]) -> str:
    judged = [name for name, function in functions.items() if function["pass_at_k"]]
    where = f" --json has it for {', '.join(judged)} alone." if judged else ""
    return f"There is no pass@k, as the reward is not one verdict, such as 1 or 0.{where}"
