"""Works out what a recipe would do, and whether it would fit, without its weights."""

import json
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any

from samestep._data import AnySplits, DemonstrationSet
from samestep._errors import NotFound
from samestep._models.hub import ModelSource, find_shape
from samestep._ranks.devices import choose_device
from samestep._ranks.sockets import LOOPBACK
from samestep._ranks.world import World
from samestep._recipe import Recipe
from samestep._run.custom_functions import load_functions
from samestep._run.environments import EnvironmentRouter
from samestep._run.prediction import predict
from samestep._run.preparation import (
    check_teacher,
    engine_config,
    load_data,
    load_text,
    tasks_of,
    tokenizer_name,
)
from samestep._text import Text


def make_plan(recipe: Recipe) -> dict[str, Any]:
    recipe, _ = load_functions(recipe)  # The loss may need a reference model.
    missing: dict[str, str] = {}
    model, text, splits = _look_up(recipe, missing)
    device = _target_device(recipe)
    found = {
        "recipe": recipe.resolved,
        "ignored_keys": recipe.ignored,
        "device": device,
        "ranks": recipe.cluster["gpus_per_node"] * recipe.cluster["num_nodes"],
        "layout": recipe.engine["parallel"],
        "data": text and splits and _summarise(splits, text),
        "not_found": missing,
        "peak_bytes_per_rank": None,
    }
    if model:
        found |= predict(recipe, model, device, recipe.cluster["gpus_per_node"], splits)
        if found["falls_back_to_hybridep"]:
            found["layout"] = found["layout"] | {"dispatcher": "hybridep"}
    if text and splits:
        _check_rewards_and_prompts(recipe, model, text, splits)
    notices = [*recipe.notices, *(splits.notices if splits else []), *found.get("notices", [])]
    return found | {"notices": notices}


def _look_up(
    recipe: Recipe, missing: dict[str, str]
) -> tuple[ModelSource | None, Text | None, AnySplits | None]:
    model = text = splits = None
    try:
        if teacher := recipe.engine["teacher"]:
            find_shape(teacher["model_name"], recipe.locate)
        model = find_shape(recipe.model_name, recipe.locate)
    except NotFound as error:
        missing["model"] = str(error)
    try:
        if model or tokenizer_name(recipe) != recipe.model_name:  # Else it would fail again.
            text = load_text(recipe)
            if model:
                check_teacher(recipe, text)
            splits = load_data(recipe, text)
    except NotFound as error:
        missing["dataset" if text else "tokenizer"] = str(error)
    if not text:
        datasets = recipe.data["train"] + recipe.data["validation"]
        names = ", ".join(str(each["data_path"] or each["dataset_name"]) for each in datasets)
        missing["dataset"] = f"{names} cannot be read without the tokenizer."
    return model, text, splits


def _target_device(recipe: Recipe) -> str:
    """Whoever plans for several nodes is seldom on one of them, so they are taken to have GPUs."""
    wanted, on_host = recipe.cluster["device"], recipe.cluster["gpus_per_node"]
    precision = recipe.engine["policy"]["precision"]
    has_gpus = wanted == "cuda" or (wanted == "auto" and recipe.cluster["num_nodes"] > 1)
    if has_gpus and precision != "float32":
        return "cuda"
    world = World(0, on_host, on_host, LOOPBACK, 0)
    return choose_device(wanted, "cluster.device", precision, world).partition(":")[0]


def _summarise(splits: AnySplits, text: Text) -> dict[str, Any]:
    rows = splits.train
    counts = {"train_prompts": len(rows), "validation_prompts": len(splits.validation or ())}
    if isinstance(rows, DemonstrationSet):
        return counts | {"first_row": [_parts(marked, text) for marked in rows.sequences(0)]}
    ids = rows.tokens[: rows.offsets[1]].tolist()
    return counts | {"prompt": text.decode(ids, keep_special=True), "prompt_ids": ids}


def _parts(marked: list[int], text: Text) -> list[dict[str, Any]]:
    """A sequence as runs of tokens that are trained on, and that are not."""
    runs = [(key, [max(x, ~x) for x in run]) for key, run in groupby(marked, lambda x: x < 0)]
    return [
        {"trained": trained, "text": text.decode(ids, keep_special=True), "ids": ids}
        for trained, ids in runs
    ]


def _check_rewards_and_prompts(
    recipe: Recipe, model: ModelSource | None, text: Text, splits: AnySplits
) -> None:
    """As training does, but with one worker for each environment, and no server."""
    busy = {name: env for name, env in recipe.env.items() if env and "num_workers" in env}
    frugal = recipe.env | {name: env | {"num_workers": 1} for name, env in busy.items()}
    with ExitStack() as stack:
        router = EnvironmentRouter(stack, replace(recipe, env=frugal))
        router.open_multi_turn(text)
        router.check(splits)
        if model:
            from samestep._native import engine

            config = json.dumps(engine_config(recipe, model, "cpu"))
            engine.check_prompts(config, *tasks_of(splits, router, text), text)
