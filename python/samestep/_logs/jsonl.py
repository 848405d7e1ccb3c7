"""Logs of one JSON object a line, each with its step. A kill may tear the last line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samestep._core.secrets import redact
from samestep._files import replace_file, write_synced

# JSON allows these in a string, but many readers end a line at them.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def append(path: Path, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
    write_synced(path, "ab", (_encode(step, row) for row in rows))


def replace(path: Path, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
    replace_file(path, (_encode(step, row) for row in rows))


def read(path: Path) -> list[dict[str, Any]]:
    return [row for _, row in _whole_lines(path)]


def cut(path: Path, step: int) -> None:
    """Atomically drops the rows after `step`, and any torn line."""
    replace_file(path, (line for line, row in _whole_lines(path) if row["step"] <= step))


def amend(path: Path, step: int, fields: Mapping[str, Any]) -> None:
    """Atomically adds fields to a step's one row."""
    rows = {row["step"]: row for row in read(path)}
    rows[step] = {**rows.get(step, {}), **fields}
    replace_file(path, (_encode(number, row) for number, row in rows.items()))


def _encode(step: int, row: Mapping[str, Any]) -> bytes:
    fields = {"step": step} | {key: value for key, value in row.items() if key != "step"}
    # Dataset columns may hold dates, bytes or lone surrogates, and none should stop a run.
    text = json.dumps(fields, ensure_ascii=False, default=str).translate(_ESCAPED_LINE_BREAKS)
    return f"{redact(text)}\n".encode(errors="backslashreplace")


def _whole_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield line, row
