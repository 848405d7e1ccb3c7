"""The exp_NNN folder of one run."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import yaml

from samestep._errors import InputError, RunError
from samestep._files import replace_file
from samestep._logs import jsonl
from samestep._logs.events import EventFile, cut_events
from samestep._logs.sharing import hide_as_in
from samestep._logs.wandb_run import WandbRun

_METRICS, _ROLLOUTS, _EVENTS = "metrics.jsonl", "rollouts.jsonl", "tensorboard"
_DROPPED, _RECIPE, _OWNER = "dropped.jsonl", "recipe.yaml", ".owner"


class RunFolder:
    """Holds recipe.yaml, metrics.jsonl, rollouts.jsonl and tensorboard/."""

    def __init__(
        self,
        log_dir: Path,
        *,
        owner: str,
        resume: Path | None,
        step: int | None,
        recipe: Mapping[str, Any],
        tensorboard: bool,
    ) -> None:
        """Continues the folder `resume` after `step`, or makes a new one.

        Continuing drops later steps, so only the `owner` that made a folder may. A run that was
        branched from a copied checkpoint gets its own.
        """
        path = log_dir
        try:
            if resume is not None and step is not None and _owner_of(resume) == owner:
                path = resume
                _cut_back(path, step)
                _keep_earlier_recipe(path, step, recipe)
            else:
                path = _claim_folder(log_dir)
                (path / _OWNER).write_bytes(os.fsencode(owner))
            _write_recipe(path / _RECIPE, recipe)
            first_step = 0 if step is None else step + 1
            self._events = EventFile(path / _EVENTS, first_step) if tensorboard else None
        except OSError as error:
            raise InputError(
                f"cannot write logs to {path}: {error.strerror}. "
                "Make it writable, or set logger.log_dir to another folder."
            ) from error
        self.path = path
        self._step = step  # The latest that was logged.
        self._wandb: WandbRun | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._events is not None:
            with suppress(OSError):  # Only a write that was already reported can fail here.
                self._events.close()
        if self._wandb is not None:
            self._wandb.close(failed=error_type is not None)

    def send_to_wandb(
        self, options: Mapping[str, Any], recipe: Mapping[str, Any], notice: Callable[[str], None]
    ) -> None:
        """Copies to W&B the steps that it lacks, and each one from now on."""
        self._wandb = WandbRun(self.path, options, recipe, notice)
        for row in self.read_metrics():
            self._wandb.add(row.pop("step"), row)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds a row, or adds to the latest step's. It is on disk when this returns."""
        with self._writing(_METRICS) as path:
            if step == self._step:
                jsonl.amend(path, step, metrics)
            else:
                jsonl.append(path, step, [metrics])
        self._step = step
        if self._wandb is not None:
            self._wandb.add(step, metrics)
        if self._events is not None:
            with self._writing(_EVENTS):
                self._events.add(step, metrics)

    def restore_step(self, step: int, checkpoint: Path) -> None:
        """A full disk may have kept a saved step out of the log. Its checkpoint has its metrics."""
        if all(row["step"] != step for row in self.read_metrics()):
            saved = json.loads((checkpoint / "training_info.json").read_bytes())["metrics"]
            self.log_metrics(step, {name: x for name, x in saved.items() if x is not None})

    def log_rollouts(self, step: int, groups: Iterable[Mapping[str, Any]]) -> None:
        with self._writing(_ROLLOUTS) as path:
            jsonl.append(path, step, groups)

    def log_dropped(self, step: int, prompts: Iterable[Mapping[str, Any]]) -> None:
        with self._writing(_DROPPED) as path:
            jsonl.append(path, step, prompts)

    def log_ignored_keys(self, reasons: Mapping[str, str]) -> None:
        if reasons:
            with self._writing("ignored_keys.json") as path:
                path.write_text(json.dumps(reasons, indent=2) + "\n", encoding="utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        return jsonl.read(self.path / _METRICS)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from error


def _owner_of(folder: Path) -> str | None:
    path = folder / _OWNER
    return os.fsdecode(path.read_bytes()) if path.is_file() else None


def _claim_folder(log_dir: Path) -> Path:
    log_dir.mkdir(parents=True, exist_ok=True)
    names = (re.fullmatch(r"exp_(\d+)", path.name) for path in log_dir.iterdir())
    number = max((int(name[1]) for name in names if name), default=0)
    while True:
        number += 1
        path = log_dir / f"exp_{number:03d}"
        with suppress(FileExistsError):  # Of two runs that race, mkdir lets one win.
            path.mkdir()
            (path / _METRICS).touch()
            (path / _ROLLOUTS).touch()
            return path


def _cut_back(folder: Path, step: int) -> None:
    jsonl.cut(folder / _METRICS, step)
    jsonl.cut(folder / _ROLLOUTS, step)
    if (folder / _DROPPED).exists():
        jsonl.cut(folder / _DROPPED, step)
    cut_events(folder / _EVENTS, step)


class _RecipeDumper(yaml.SafeDumper):
    """Quotes strings such as "1e5", which YAML 1.1 leaves bare and recipes read as numbers."""


_RecipeDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def _keep_earlier_recipe(folder: Path, step: int, recipe: Mapping[str, Any]) -> None:
    kept = folder / f"recipe.until_step_{step}.yaml"
    try:
        earlier = hide_as_in(recipe, yaml.safe_load((folder / _RECIPE).read_bytes()))
    except (FileNotFoundError, yaml.YAMLError):
        return
    # An existing copy is the recipe that really trained this step, so it is not replaced.
    if earlier != recipe and isinstance(earlier, dict) and not kept.exists():
        _write_recipe(kept, earlier)


def _write_recipe(path: Path, recipe: Mapping[str, Any]) -> None:
    text = yaml.dump(dict(recipe), Dumper=_RecipeDumper, sort_keys=False, allow_unicode=True)
    replace_file(path, [text.encode()])
