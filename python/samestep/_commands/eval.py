"""`samestep eval`: how the policy does on a recipe's prompts, and whether it could learn."""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from samestep._core.terminal import printable
from samestep._ranks.seat import find_seat
from samestep._recipe import Recipe
from samestep._recipe.opening import open_recipe
from samestep._run.preparation import (
    Preparation,
    add_recipe_flags,
    checkpoint_dir,
    on_ranks,
    raise_if_signalled,
    recipe_and_overrides,
)

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

_MEANS = "length", "truncation_rate", "groups_with_gradient"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_recipe_flags(parser, with_json=True)


def run(flags: argparse.Namespace) -> None:
    if found := evaluate(*recipe_and_overrides(flags)):
        print(
            json.dumps(found, indent=2) if flags.json else printable(_describe(found)), flush=True
        )


def evaluate(path: str, overrides: list[str]) -> dict[str, Any] | None:
    """None on every rank but the first."""
    with open_recipe(path, overrides, evaluating=True) as recipe:
        seat = find_seat(recipe.cluster["gpus_per_node"], recipe.cluster["num_nodes"])
        found = on_ranks(recipe, seat, partial(_lead, recipe), owns_process=True)
    return None if seat and seat.rank > 0 else found


def _lead(recipe: Recipe, ranks: "Ranks | None") -> dict[str, Any]:
    with ExitStack() as stack:
        ready = Preparation(stack, recipe, ranks)
        inputs = ready.hand_over(ready.fetch_weights() | {"samples_only": True}, None)

        from samestep._native import engine

        ready.progress.say(f"Evaluating {recipe.model_name}.{_point_to_checkpoint(recipe)}")
        ready.progress.begin(0, 0)
        found, signal = engine.evaluate(*inputs, ready.text, ranks, ready.players.service)
        raise_if_signalled(signal)
        if not found["pass_at_k"]:
            ready.progress.say(_explain_no_passes(found["functions"]))
        split = "validation" if ready.splits.validation else "train"
        rows = len(ready.splits.validation or ready.splits.train)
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


def _describe(found: dict[str, Any]) -> str:
    rows = {f"pass@{k}": value for k, value in found["pass_at_k"].items()}
    rows["score"] = found["score"]
    if len(found["functions"]) > 1:
        rows |= {f"  {name}": function["score"] for name, function in found["functions"].items()}
    rows |= {name.replace("_", " "): found[name] for name in _MEANS}
    heading = (
        "{prompts:,} of {prompts_in_split:,} {split} prompts, {samples:,} samples, "
        "{unscored_samples:,} unscored. +/- is one standard error over prompts."
    )
    lines, width = [heading.format(**found)], max(map(len, rows))
    for name, value in rows.items():
        mean, error = (
            "-" if value[key] is None else f"{value[key]:.3f}" for key in ("mean", "standard_error")
        )
        fewer = f"  ({value['prompts']:,} prompts)" if value["prompts"] < found["prompts"] else ""
        lines.append(f"{name:<{width}} {mean:>9} +/- {error}{fewer}")
    return "\n".join(lines)
