"""The JSON file. Each workload has an entry, which says what it was measured on."""

import json
from datetime import UTC, datetime
from pathlib import Path

from harness import machine
from harness.contest import Contest
from harness.side import Result, Settings


def _read(path: Path) -> Result:
    return json.loads(path.read_text()) if path.exists() else {}


def _hardware() -> Result:
    return {"cpu": machine.cpu_name(), "cores": machine.cores()}


def settings(path: Path, workload: str) -> dict[str, Settings]:
    entry = _read(path).get(workload, {})
    return entry["settings"] if entry.get("machine") == _hardware() else {}


def save(path: Path, workload: str, figures: Result, contest: Contest) -> None:
    entry = figures | {
        "machine": _hardware(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "repeats": contest.repeats,
        "versions": contest.versions,
        "settings": contest.settings,
        "failures": contest.failures,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(_read(path) | {workload: entry}, indent=2) + "\n")
