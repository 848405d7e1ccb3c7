"""Chooses the groups of a rollouts.jsonl that fit on the page."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from samestep._errors import InputError
from samestep._logs.report.runs import parse_row

_STEP = re.compile(rb'\{"step": (\d{1,15}),')
_MISSES = 16  # Stop looking after this many groups that did not fit.

Line = tuple[int, int]  # Its number, and its offset in the file.


@dataclass
class ChosenGroups:
    groups: list[bytes] = field(default_factory=list)  # Encoded, in the order of the file.
    logged_groups: int = 0
    logged_steps: int = 0


def choose(path: Path, room: int, encode: Callable[[Any], bytes]) -> ChosenGroups:
    """Takes a group from every step before a second from any, with the steps evenly spread."""
    if not path.exists():
        return ChosenGroups()
    chosen, misses = {}, 0
    with path.open("rb") as file:  # Opened once, since a resuming run replaces the file.
        steps = _index(file, path)
        rounds = zip_longest(*(steps[step] for step in _spread(sorted(steps))))
        for number, offset in (line for lines in rounds for line in lines if line):
            file.seek(offset)
            group = encode(_shown(file.readline(), f"{path}:{number}"))
            if len(group) < room:
                chosen[number], room = group, room - len(group) - 1
            elif (misses := misses + 1) == _MISSES:
                break
    return ChosenGroups(
        [chosen[n] for n in sorted(chosen)], sum(map(len, steps.values())), len(steps)
    )


def _index(file: BinaryIO, path: Path) -> dict[int, list[Line]]:
    """The file may hold gigabytes, so a line is not parsed when its opening gives the step."""
    steps, offset = defaultdict(list), 0
    for number, line in enumerate(file, 1):
        if line.endswith(b"\n") and (opening := _STEP.match(line)):
            steps[int(opening[1])].append((number, offset))
        elif not line.isspace():
            if (row := parse_row(line, f"{path}:{number}")) is None:
                break
            steps[row["step"]].append((number, offset))
        offset += len(line)
    return steps


def _spread(steps: list[int]) -> Iterator[int]:
    """Yields the last step, the first, the middle and so on, so that any prefix spans the run."""
    last = len(steps) - 1
    yield from steps[-1:] + steps[: min(last, 1)]
    spans = [(0, last)]
    for low, high in spans:
        if high - low > 1:
            middle = (low + high) // 2
            yield steps[middle]
            spans += [(low, middle), (middle, high)]


def _shown(line: bytes, place: str) -> dict[str, Any]:
    group = parse_row(line, place) or {}
    try:
        texts = {key: group.get(key) for key in ("row", "prompt", "answer")}
        shown: dict[str, Any] = {key: str(x) for key, x in texts.items() if x is not None}
        shown["step"] = group["step"]
        return shown | {"samples": [_shown_sample(sample) for sample in group["samples"]]}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{place}: not a group of samples. Mend or delete that line.") from None


def _shown_sample(sample: dict[str, Any]) -> dict[str, Any]:
    turns = sample.get("turns") or [(0, len(sample["token_ids"]))]
    return {
        "parts": [*map(str, sample.get("parts") or ["", sample["text"]])],
        "turns": len(turns),
        "tokens": sum(end - begin for begin, end in turns),
        "finish": str(sample.get("finish_reason", "")),
        "masked": bool(sample.get("masked")),
        # As text, since strict JSON has no NaN.
        "reward": None if sample["reward"] is None else f"{sample['reward']:.6g}",
        "scores": [(name, f"{x:.6g}") for name, x in sample.get("scores", {}).items()],
        "extras": [(name, str(x)) for name, x in sample.get("extras", {}).items()],
        "advantage": f"{sample['advantage']:.6g}",
    }
