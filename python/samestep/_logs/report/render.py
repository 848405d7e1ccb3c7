"""Joins the runs' data and the files of page/ into one document."""

import json
import zlib
from base64 import b64encode
from dataclasses import asdict
from functools import cache
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vl_convert import javascript_bundle

from samestep._errors import InputError
from samestep._logs.report.rollouts import ChosenGroups, choose
from samestep._logs.report.runs import LoggedRun, read_runs

ROLLOUT_BYTES = 20_000_000
_NOTEBOOK_ROLLOUT_BYTES = 2_000_000
_OPENING = b'<!doctype html>\n<html lang="en" data-generator="samestep">'
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = "dom", "series", "chart", "steering", "phases", "curves", "tables", "rollouts", "main"


def write_report(paths: list[Path], output: Path) -> tuple[list[str], int]:
    """Returns the runs' names and the page's size. It overwrites no file but an earlier report."""
    try:
        if output.is_file():
            with output.open("rb") as file:
                if file.read(len(_OPENING)) not in (_OPENING, b""):
                    raise InputError(f"{output} exists and is not a report. Name another with -o.")
        runs = read_runs(paths)
        page = _render(runs, ROLLOUT_BYTES)
        output.parent.mkdir(parents=True, exist_ok=True)
        return [run.name for run in runs], output.write_bytes(page)
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None


def render_small(folder: Path) -> str:
    """With fewer rollouts, for a notebook, which saves it in its own file."""
    return _render(read_runs([folder]), _NOTEBOOK_ROLLOUT_BYTES).decode()


def _render(runs: list[LoggedRun], rollout_bytes: int) -> bytes:
    rollouts = _share_room(runs, rollout_bytes)
    data = _encode([_describe(run, rollouts[run.folder]) for run in runs])
    # Each run's groups are a block of their own, which the page parses when they are shown.
    blocks = [data, *(b"[%b]" % b",".join(rollouts[run.folder].groups) for run in runs)]
    style = _read("page.css")
    script = "\n".join(['"use strict";', _vega(), *(_read(f"{name}.js") for name in _SCRIPTS)])
    page = Template(_read("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data="\n".join(f'<script type="application/json">{x.decode()}</script>' for x in blocks),
    )
    return page.encode()


@cache
def _vega() -> str:
    """The chart library, 0.9 MB, in a function so that its top-level names do not meet ours."""
    notice = "// Vega, Vega-Lite and Vega-Embed: BSD 3-Clause licence, https://vega.github.io"
    bundle = javascript_bundle("window.vegaEmbed = vegaEmbed;")
    return f"{notice}\n(() => {{{bundle}}})();"


def _share_room(runs: list[LoggedRun], total: int) -> dict[Path, ChosenGroups]:
    """Shares the bytes equally. Small files go first, and leave their rest to the others."""
    paths = [run.folder / "rollouts.jsonl" for run in runs]
    paths.sort(key=lambda path: path.exists() and path.stat().st_size)
    room, chosen = total - len(paths), {}
    for done, path in enumerate(paths):
        chosen[path.parent] = choose(path, room // (len(paths) - done), _encode)
        room -= sum(len(group) + 1 for group in chosen[path.parent].groups)
    return chosen


def _describe(run: LoggedRun, rollouts: ChosenGroups) -> dict[str, Any]:
    axes: dict[bytes, int] = {}  # Most metrics have the same steps.
    metrics = []
    for name, pairs in run.metrics.items():
        steps, values = np.array(pairs).reshape(-1, 2)[::-1].T
        steps, latest = np.unique(steps, return_index=True)
        with np.errstate(over="ignore"):
            packed = _pack(values[latest].astype("<f4"))
        metrics.append((name, axes.setdefault(steps.tobytes(), len(axes)), packed))
    return {
        "name": run.name,
        "axes": [_pack(np.frombuffer(steps).astype("<f8")) for steps in axes],
        "metrics": metrics,
        "recipe": [*run.recipe.items()],
        "gates": [{"name": name} | asdict(verdict) for name, verdict in run.gates.items()],
        "notes": run.notes,
        "loggedGroups": rollouts.logged_groups,
        "loggedSteps": rollouts.logged_steps,
    }


def _pack(values: NDArray[Any]) -> str:
    return b64encode(zlib.compress(values.tobytes(), level=1)).decode()


def _encode(value: Any) -> bytes:
    """JSON that cannot end its script element. A lone surrogate becomes its JSON escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def _read(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return b64encode(sha256(text.encode()).digest()).decode()
