"""The exp_NNN folder of one run."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import yaml

from samestep._errors import InputError, RunError
from samestep._logging import jsonl
from samestep._logging.events import EventFile, cut_events

_METRICS, _ROLLOUTS, _EVENTS = "metrics.jsonl", "rollouts.jsonl", "tensorboard"


class RunFolder:
    """Holds recipe.yaml, metrics.jsonl, rollouts.jsonl and tensorboard/. Get one from `open`."""

    def __init__(self, path: Path, events: EventFile | None) -> None:
        self.path = path
        self._events = events

    @classmethod
    def open(
        cls,
        log_dir: Path,
        *,
        resume: Path | None,
        step: int | None,
        recipe: Mapping[str, Any],
        tensorboard: bool,
    ) -> Self:
        """Continues the folder `resume` after `step`, if it still exists, or makes a new one."""
        path = log_dir
        try:
            if resume is not None and step is not None and resume.is_dir():
                path = resume
                _cut_back(path, step)
            else:
                path = _claim_folder(log_dir)
            _write_recipe(path, recipe)
            first_step = 0 if step is None else step + 1
            return cls(path, EventFile(path / _EVENTS, first_step) if tensorboard else None)
        except OSError as error:
            raise InputError(
                f"cannot write logs to {path}: {error.strerror}. "
                "Make it writable, or set logger.log_dir to another folder."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._events is not None:
            with suppress(OSError):  # Only a write that was already reported can fail here.
                self._events.close()

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Call once a step. The line is on disk when this returns."""
        with self._writing(_METRICS) as path:
            jsonl.append(path, step, [metrics])
        if self._events is not None:
            with self._writing(_EVENTS):
                self._events.add(step, metrics)

    def log_rollouts(self, step: int, groups: Iterable[Mapping[str, Any]]) -> None:
        with self._writing(_ROLLOUTS) as path:
            jsonl.append(path, step, groups)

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
    cut_events(folder / _EVENTS, step)


class _RecipeDumper(yaml.SafeDumper):
    """Quotes strings such as "1e5", which YAML 1.1 leaves bare and recipes read as numbers."""


_RecipeDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def _write_recipe(folder: Path, recipe: Mapping[str, Any]) -> None:
    draft = folder / "recipe.yaml.tmp"
    text = yaml.dump(dict(recipe), Dumper=_RecipeDumper, sort_keys=False, allow_unicode=True)
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / "recipe.yaml")
