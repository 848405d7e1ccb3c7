"""Finds run folders, and reads their metrics and recipes."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from samestep._core.terminal import print_notice
from samestep._errors import InputError
from samestep._files import open_text
from samestep._logs.gates import Verdict, judge_one
from samestep._logs.sharing import without_secrets

_METRICS = "metrics.jsonl"


@dataclass
class LoggedRun:
    folder: Path
    name: str = ""
    # Each metric's steps and values, interleaved. A dict by step would take ten times the memory.
    metrics: "dict[str, array[float]]" = field(default_factory=dict)
    recipe: dict[str, str] = field(default_factory=dict)  # By dotted key.
    gates: dict[str, Verdict] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(path)}
    runs = [_read_run(folder) for folder in folders.values()]
    empty = ", ".join(str(run.folder) for run in runs if not run.metrics)
    runs = [run for run in runs if run.metrics]
    if not runs:
        raise InputError(f"{empty}: no step is logged yet. Try again after the first.")
    if empty:
        print_notice(f"Leaving out {empty}: no step is logged yet.")
    for run, name in zip(runs, _names([run.folder.resolve().parts for run in runs]), strict=True):
        run.name = name
    return runs


def parse_row(line: str | bytes, place: str) -> dict[str, Any] | None:
    """A line of a log, or None for a last one that a live or killed run has not finished."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        if line.splitlines() == [line]:  # No line break, at its end or within.
            return None
        raise InputError(f"{place}: not valid JSON. Mend or delete that line.") from None
    step = row.get("step") if isinstance(row, dict) else None
    if not (isinstance(step, int | float) and 0 <= step < 2**53 and step % 1 == 0):
        raise InputError(f'{place}: must be an object with a whole number as its "step".')
    return dict(row)


def _run_folders(path: Path) -> list[Path]:
    if path.name == _METRICS and path.is_file():
        return [path.parent]
    if (path / _METRICS).is_file():
        return [path]
    inside = [file.parent for file in path.glob(f"exp_*/{_METRICS}")]
    if not inside:
        problem = f"has no {_METRICS} and no exp_NNN" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {problem}. Name a run's logger.log_dir, or an exp_NNN in it.")
    return sorted(inside, key=lambda folder: (len(folder.name), folder.name))


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """Paths without the beginning and the end that they all share."""
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, paths)) > 1 and len({path[end] for path in paths}) == 1:
            paths = [path[rest] for path in paths]
    return ["/".join(path) for path in paths]


def _read_run(folder: Path) -> LoggedRun:
    run = LoggedRun(folder)
    _read_metrics(run, folder / _METRICS)
    path = folder / "recipe.yaml"
    if not path.exists():
        run.notes.append("It has no recipe.yaml, so its settings and gates are unknown.")
        return run
    try:
        recipe = yaml.safe_load(path.read_bytes()) or {}
        run.recipe = dict(_flatten(without_secrets(recipe)))
        gates = (recipe.get("gates") or {}).items()
        run.gates = {str(name): _judge(gate, run) for name, gate in gates if gate is not None}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not a recipe as training writes it: {cause}") from None
    return run


def _read_metrics(run: LoggedRun, path: Path) -> None:
    metrics: dict[str, array[float]] = defaultdict(lambda: array("d"))
    with open_text(path, errors="replace") as file:  # A torn last line may end inside a character.
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            if (row := parse_row(line, f"{path}:{number}")) is None:
                run.notes.append(f"The last line of {_METRICS} is unfinished, and is left out.")
                break
            step = row.pop("step")
            try:
                for name, value in row.items():
                    metrics[name].fromlist([step, math.nan if value is None else float(value)])
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"{path}:{number}: {name} is not a number.") from None
    run.metrics = dict(metrics)


def _judge(gate: str, run: LoggedRun) -> Verdict:
    named = {name: pairs if name in gate else [] for name, pairs in run.metrics.items()}
    series = {
        name: {f"{step:.0f}": value for step, value in zip(pairs[::2], pairs[1::2], strict=True)}
        for name, pairs in named.items()
    }
    return judge_one(gate, series)


def _flatten(tree: dict[str, Any], section: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{section}{name}.")
        else:
            text = json.dumps(value, ensure_ascii=False, default=str)
            yield f"{section}{name}", value if isinstance(value, str) else text
