"""Every rank but the first. It has no dataset, reward or log, and does what rank 0 commands."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from samestep._core.garbage import collect_less_often
from samestep._core.paths import find_path
from samestep._core.terminal import escape_diagnostics
from samestep._data_plane import join_store
from samestep._errors import InputError, RunError
from samestep._models.hub import fetch_tokenizer, find_model
from samestep._native import engine
from samestep._processes import Channel
from samestep._ranks.devices import device_like
from samestep._ranks.ranks import Ranks, report
from samestep._ranks.world import World
from samestep._run.custom_functions import CustomFunctions, Loss
from samestep._text import Text

ENTRY = f"{__name__}:main"


class LazyText:
    """Only stop strings need a tokenizer here, and loading one takes seconds."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = Path(folder)
        self._name = name

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._text.decode(ids, keep_special)

    @cached_property
    def _text(self) -> Text:
        is_here = self._folder.is_dir()
        folder = self._folder if is_here else fetch_tokenizer(self._name, find_path)
        return Text(folder, None)  # Decoding needs no template.


def follow(ranks: Ranks, functions: CustomFunctions) -> Any:
    """Does the job that `PreparedRun.share_config` describes, and returns rank 0's result."""
    job = ranks.await_job()
    if job["version"] != (own := version("samestep")):
        raise InputError(f"this is Samestep {own}, but rank 0 runs {job['version']}.")
    policy = job["config"]["policy"]
    ranks.device = device_like(job["config"]["device"], policy["precision"], ranks.world)
    job["config"]["device"] = ranks.device
    if not _has_files(policy):
        policy |= find_model(job["model"], find_path).for_engine()
    if (teacher := job["config"]["teacher"]) and not _has_files(teacher):
        teacher |= find_model(teacher["model_name"], find_path).for_engine()
    with join_store(job["store"], ranks) if job["store"] else nullcontext() as store:
        text = LazyText(*job["tokenizer"])
        engine.follow(json.dumps(job["config"]), ranks, text, store, functions)
    return ranks.await_result()


def _has_files(policy: dict[str, Any]) -> bool:
    """Whether this host has the model where rank 0 has it."""
    adapter = policy["model_additions"].get("adapter")
    has_adapter = adapter is None or Path(adapter).is_dir()
    return has_adapter and Path(policy["model_folder"], "config.json").is_file()


def main(parent: Channel, world: dict[str, Any], timeout_s: float) -> None:
    """The entry point of a rank that rank 0 started, which sends it the loader of any loss."""
    escape_diagnostics()
    collect_less_often()
    loss = parent.recv()
    ranks = Ranks(World(**world), timeout_s, owns_process=True)
    try:
        with ranks:
            follow(ranks, CustomFunctions(loss and Loss(loss)))
    except (InputError, RunError, OSError, MemoryError, KeyboardInterrupt, SystemExit) as error:
        if ranks.should_report():
            report(error)
    os._exit(0)  # Tearing torch down takes longer than rank 0 should wait.
