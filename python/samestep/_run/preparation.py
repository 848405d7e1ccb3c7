"""Builds the engine's inputs from a recipe. train, plan and eval share it, so their ids agree."""

import json
import signal
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from samestep._core.paths import expand_home
from samestep._data import (
    AnySplits,
    DemonstrationSet,
    DemonstrationSplits,
    load_demonstrations,
    load_splits,
)
from samestep._data.hold_out import SplitBy
from samestep._data_plane import Store
from samestep._errors import InputError
from samestep._logs import Progress
from samestep._models.hub import ModelSource, fetch_tokenizer, find_model, find_shape
from samestep._ranks.devices import choose_device, is_choice_urgent
from samestep._ranks.world import describe_unused_launcher, find_world
from samestep._recipe import Recipe
from samestep._recipe.cuts import describe_cuts
from samestep._recipe.objectives import SUPERVISED
from samestep._run.custom_functions import CustomFunctions
from samestep._run.environments import EnvironmentRouter
from samestep._run.identity.provenance import split_of_saved_run
from samestep._run.reporter import Reporter
from samestep._run.task import Task
from samestep._text import Text

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

Split = Task | DemonstrationSet  # As the engine takes it.


def on_ranks(
    recipe: Recipe,
    lead: Callable[["Ranks | None"], Any],
    owns_process: bool,
    functions: CustomFunctions,
) -> tuple[Any, int]:
    """Rank 0 calls `lead` while the others obey its commands.

    Every rank returns the result of `lead`, which must suit JSON, and its own number.
    """
    world = find_world(recipe.cluster["gpus_per_node"], recipe.cluster["num_nodes"])
    if world is None:
        return lead(None), 0

    from samestep._ranks.ranks import Ranks
    from samestep._run.follower import ENTRY, follow

    loss = functions.loss and functions.loss.loader
    timeout_s = recipe.cluster["timeout_s"]
    with Ranks(
        world, timeout_s, owns_process=owns_process, follower_entry=ENTRY, follower_message=loss
    ) as ranks:
        if ranks.rank > 0:
            return follow(ranks, functions), ranks.rank
        ranks.result = lead(ranks)
        return ranks.result, 0


def raise_if_signalled(number: int) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if number:
        raise SystemExit(128 + number)


def tokenizer_name(recipe: Recipe) -> str:
    return str(recipe.tokenizer["name"] or recipe.model_name)


def load_text(recipe: Recipe) -> Text:
    settings = recipe.tokenizer
    template = settings["chat_template"]
    if template and template.endswith(".jinja"):
        template = str(recipe.locate(template) or template)
    folder = fetch_tokenizer(tokenizer_name(recipe), recipe.locate)
    return Text(folder, template, settings["chat_template_kwargs"])


def check_teacher(recipe: Recipe, text: Text) -> None:
    """The teacher reads the policy's ids, so each must be the same token to both."""
    if not (teacher := recipe.engine["teacher"]):
        return
    ours = text.vocabulary()
    theirs = Text(fetch_tokenizer(teacher["model_name"], recipe.locate), None).vocabulary()
    if differing := ours.items() ^ theirs.items():
        token, id_ = min(differing, key=lambda item: item[::-1])
        raise InputError(
            f"teacher.model_name: {teacher['model_name']} has another tokenizer than "
            f"{tokenizer_name(recipe)}: only one of them has {token!r:.40} as id {id_}. "
            "Choose a teacher with the policy's tokenizer."
        )


def load_data(recipe: Recipe, text: Text) -> AnySplits:
    data, seed, locate = recipe.data, recipe.engine["grpo"]["seed"], recipe.locate
    splits: AnySplits
    if recipe.objective in SUPERVISED:
        splits = load_demonstrations(data, recipe.objective, text, seed=seed, locate=locate)
    else:
        most, by = data["max_input_seq_length"] - 1, split_by(recipe)
        splits = load_splits(
            data, text, max_prompt_tokens=most, seed=seed, locate=locate, split_by=by
        )
    splits.notices.extend(describe_cuts(recipe, splits))
    return splits


def split_by(recipe: Recipe) -> SplitBy:
    return split_of_saved_run(checkpoint_dir(recipe)) if resumes(recipe) else "question"


def resumes(recipe: Recipe) -> bool:
    has_checkpoints = any(checkpoint_dir(recipe).glob("step_*"))
    return has_checkpoints and recipe.engine["checkpointing"]["enabled"] and not recipe.fresh


def tasks_of(
    splits: AnySplits, router: EnvironmentRouter, text: Text
) -> tuple[Split, Split | None]:
    """Returns the training task, and the validation task if there is one."""
    if isinstance(splits, DemonstrationSplits):
        return splits.train, splits.validation
    validation = Task(splits.validation, router, text) if splits.validation else None
    return Task(splits.train, router, text), validation


def engine_config(
    recipe: Recipe, model: ModelSource, device: str, has_weights: bool = False
) -> dict[str, Any]:
    config = deepcopy(recipe.engine)
    config["device"] = device
    config["policy"] |= model.for_engine()
    if teacher := config["teacher"]:
        find = find_model if has_weights else find_shape
        teacher |= find(teacher["model_name"], recipe.locate).for_engine()
    config["checkpointing"] |= {"identity": recipe.identity, "fresh": recipe.fresh}
    config["checkpointing"]["checkpoint_dir"] = str(checkpoint_dir(recipe))
    return config


def checkpoint_dir(recipe: Recipe) -> Path:
    return expand_home(recipe.engine["checkpointing"]["checkpoint_dir"]).resolve()


class EngineInputs(NamedTuple):
    """The first arguments of the engine's Run and evaluate."""

    config: str
    train: Split
    validation: Split | None
    reporter: Reporter


class PreparedRun:
    """Loads and checks all that rank 0 needs except the weights. `stack` closes what it opens."""

    def __init__(self, stack: ExitStack, recipe: Recipe, ranks: "Ranks | None") -> None:
        self._recipe, self._ranks = recipe, ranks
        # Choosing a device imports torch, which is slow, so other input is checked first if it can.
        early = self._choose_device() if is_choice_urgent(recipe.cluster["device"]) else None
        self.progress = stack.enter_context(Progress())
        self.router = EnvironmentRouter(stack, recipe, self.progress.notice)
        alone = [] if ranks else describe_unused_launcher()
        for notice in [*_describe_ignored(recipe.ignored), *recipe.notices, *alone]:
            self.progress.notice(notice)
        self.text = load_text(recipe)
        check_teacher(recipe, self.text)
        self.splits = load_data(recipe, self.text)
        for notice in self.splits.notices:
            self.progress.notice(notice)
        self.router.open_multi_turn(self.text)
        self.router.open_server(self.text, self.progress)
        self.router.check(self.splits)
        self.device = early or self._choose_device()

    def fetch_weights(self) -> dict[str, Any]:
        """Downloads the model if necessary, and returns the engine's configuration."""
        model = find_model(self._recipe.model_name, self._recipe.locate)
        config = engine_config(self._recipe, model, self.device, has_weights=True)
        generation = config["policy"]["generation"]
        generation["stop_token_ids"] = [*(generation["stop_token_ids"] or []), *self.text.eos_ids]
        return config

    def share_config(self, config: dict[str, Any], store: Store | None) -> EngineInputs:
        """Gives the other ranks their job."""
        if self._ranks:  # Folders are given by name too, as other hosts may keep them elsewhere.
            self._ranks.job = {
                "config": config,
                "version": version("samestep"),
                "model": self._recipe.model_name,
                "tokenizer": [str(self.text.folder), tokenizer_name(self._recipe)],
                "store": store and store.settings,
            }
        reporter = Reporter(
            self._recipe,
            self.progress,
            self.router,
            self.splits.train,
            self.text,
            self._ranks,
            store,
        )
        tasks = tasks_of(self.splits, self.router, self.text)
        return EngineInputs(json.dumps(config), *tasks, reporter)

    def _choose_device(self) -> str:
        wanted = self._recipe.cluster["device"]
        precision = self._recipe.engine["policy"]["precision"]
        world = self._ranks.world if self._ranks else None
        device = choose_device(wanted, "cluster.device", precision, world)
        if self._ranks:
            self._ranks.device = device
        return device


def _describe_ignored(ignored: dict[str, str], shown: int = 6) -> list[str]:
    names = ", ".join(list(ignored)[:shown]) + (", ..." if len(ignored) > shown else "")
    line = (
        f"Ignoring {len(ignored)} keys that have no effect here (`samestep plan` says why): {names}"
    )
    return [line] if ignored else []
