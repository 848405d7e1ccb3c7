"""A run's metrics as series, from our metrics.jsonl or from NeMo RL's JSON."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from samestep._errors import InputError
from samestep._files import join_lines, read_pieces

Series = dict[str, float]  # Step, as a string -> value.
Metrics = dict[str, Series]


def load_metrics(path: str | Path) -> Metrics:
    """Reads a run folder, a log folder's newest run, a metrics.jsonl or NeMo RL's metrics JSON."""
    path = _metrics_file(Path(path))
    lines = list(join_lines(path, read_pieces(path)))
    first = next((line.lstrip() for line in lines if line.strip()), "")
    if first.startswith("["):
        items = enumerate(_parse(path, "".join(lines), 1), 1)
        return from_rows((f"{path}: item {number}", row) for number, row in items)
    if ".jsonl" in path.suffixes[-2:] or re.match(r'\{[^{}]*"step"\s*:\s*\d', first):
        filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        return from_rows((f"{path}:{n}", _parse(path, line.rstrip(), n)) for n, line in filled)
    return _from_series(path, _parse(path, "".join(lines), 1))


def from_rows(rows: Iterable[tuple[str, Any]]) -> Metrics:
    """From one object a step, each with its place for messages."""
    metrics: Metrics = {}
    for place, row in rows:
        step = _step(_object(row, place).get("step"), place)
        for name, value in row.items():
            if name != "step":
                metrics.setdefault(name, {})[step] = _value(value, f"{place}: {name}")
    return metrics


def _metrics_file(path: Path) -> Path:
    try:
        names = [entry.name for entry in path.iterdir() if entry.is_dir()]
    except OSError:  # It is a file, or else reading it will say what is wrong.
        return path
    runs = [name for name in names if re.fullmatch(r"exp_\d+", name)]
    if runs and not (path / "metrics.jsonl").exists():
        path /= max(runs, key=lambda name: int(name.removeprefix("exp_")))
    return path / "metrics.jsonl"


def _from_series(path: Path, document: Any) -> Metrics:
    metrics: Metrics = {}
    for name, series in _object(document, f"{path}:1").items():
        place = f"{path}: {name}"
        if not isinstance(series, dict):
            raise InputError(f'{place}: must map steps to values, as in {{"1": 0.5}}')
        metrics[name] = {_step(step, place): _value(x, place) for step, x in series.items()}
    return metrics


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}:{line}: nests too deeply to be metrics") from None


def _object(value: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{place}: must be a JSON object of metrics")
    return value


def _step(step: Any, place: str) -> str:
    digits = re.fullmatch(r"(\d{1,15})(\.0)?", str(step))
    if not digits:
        raise InputError(f"{place}: the step must be a whole number, not {reprlib.repr(step)}")
    return str(int(digits[1]))


def _value(value: Any, place: str) -> float:
    try:
        return math.nan if value is None else float(value)  # Strict JSON writes NaN as null.
    except (TypeError, ValueError):
        raise InputError(f"{place}: {reprlib.repr(value)} is not a number") from None
