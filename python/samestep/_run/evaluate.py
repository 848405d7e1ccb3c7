"""Samples from a recipe's policy and scores the samples, without training."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep._core.paths import expand_home
from samestep._errors import InputError
from samestep._logs import jsonl
from samestep._recipe import Overrides, Recipe, Source
from samestep._recipe.opening import open_recipe
from samestep._run.custom_functions import CustomFunctions
from samestep._run.preparation import PreparedRun, checkpoint_dir, on_ranks, raise_if_signalled
from samestep._run.success import name_in_metrics, with_success

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

Groups = list[dict[str, Any]]  # As in rollouts.jsonl.

_OPENING = b'{"step": 0, "row": '  # Training's groups begin at step 1.


def evaluate_on_this_rank(
    source: Source,
    overrides: Overrides,
    keywords: Mapping[str, Any],
    success: Any,
    output: str | os.PathLike[str] | None,
    *,
    owns_process: bool,
) -> tuple[dict[str, Any], Groups | None]:
    """Returns the figures and, on rank 0, the groups."""
    groups: Groups = []

    def lead(ranks: "Ranks | None") -> dict[str, Any]:
        path = _claim(expand_home(os.fspath(output))) if output else None
        hint = "" if keywords.get("model") else _point_to_checkpoint(recipe)
        found = _measure(with_success(recipe, success), success, hint, ranks, groups)
        if path:
            jsonl.replace(path, 0, groups)
        return found

    with open_recipe(source, overrides, keywords=keywords, evaluating=True) as recipe:
        found, rank = on_ranks(recipe, lead, owns_process, CustomFunctions())
    if keywords.get("data") is not None:
        found["split"] = "data"
    return json.loads(json.dumps(found)), None if rank else groups


def _claim(path: Path) -> Path:
    """Before any sampling, makes sure that the file can be written and holds nothing else."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            if file.read(len(_OPENING)) not in (_OPENING, b""):
                raise InputError(f"{path} exists, and is not an evaluation's. Name another file.")
    except OSError as error:
        raise InputError(f"The samples cannot be saved as {path}: {error.strerror}.") from None
    return path


def _measure(
    recipe: Recipe, success: Any, hint: str, ranks: "Ranks | None", groups: Groups
) -> dict[str, Any]:
    """Returns the figures, and fills `groups`."""
    if not recipe.env_names:
        raise InputError("No dataset has an env_name, so there is no reward to measure. Name one.")
    recipe = replace(recipe, engine=recipe.engine | {"teacher": None})
    with ExitStack() as stack:
        prepared = PreparedRun(stack, recipe, ranks)
        agent = prepared.router.multi_turn
        success = name_in_metrics(recipe, success, agent.name_of_rewards("agent") if agent else "")
        inputs = prepared.share_config(prepared.fetch_weights() | {"samples_only": True}, None)

        from samestep._native import engine

        prepared.progress.say(f"Evaluating {recipe.model_name}.{hint}")
        prepared.progress.begin(0, 0)
        found, sampled, signal = engine.evaluate(
            *inputs, prepared.text, ranks, prepared.router.service, success
        )
        raise_if_signalled(signal)
        if not found["pass_at_k"]:
            prepared.progress.say(_explain_no_passes(found["functions"]))
        prompts = prepared.splits.validation or prepared.splits.train
        groups += map(replace(inputs.reporter, prompts=prompts).describe_group, sampled)
        split = "validation" if prepared.splits.validation else "train"
        heading = {"model": recipe.model_name, "split": split, "prompts_in_split": len(prompts)}
        return heading | found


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
    where += " Name the function that decides a pass with --success, or success= in Python."
    return f"There is no pass@k, as the reward is not one verdict, such as 1 or 0.{where}"
