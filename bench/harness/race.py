"""A kernel side's timing: each variant on each case, checked against a reference."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

import torch

BF16_TOLERANCE = 0.02  # A few roundings to 8 bits come to about 0.005.


class Trial(NamedTuple):
    calls: Sequence[Callable[[], Any]]  # Taken in turn, so that none finds its weights in cache.
    expected: torch.Tensor  # The leading rows of the first call's output.


class Variant(NamedTuple):
    cases: Sequence[str]
    trials: Callable[[Sequence[str]], Iterator[Trial]]  # One for each of the cases given.


def race(
    variants: dict[str, Variant],
    seconds: float,
    chosen: dict[str, str] | None = None,
    tolerance: float = BF16_TOLERANCE,
) -> dict[str, Any]:
    """Each case's best time, and by which variant. With `chosen`, only those variants run."""
    best: dict[str, tuple[float, str]] = {}
    errors = []
    for name, variant in variants.items():
        cases = [case for case in variant.cases if chosen is None or chosen[case] == name]
        for case, trial in zip(cases, variant.trials(cases) if cases else (), strict=True):
            errors.append(_error(trial))  # Also the warm-up.
            if not errors[-1] <= tolerance:
                sys.exit(f"The output of {name} at {case} is off by {errors[-1]:.3f}.")
            entry = (_median_seconds(trial.calls, seconds), name)
            best[case] = min(entry, best.get(case, entry))
    return {
        "cases": {case: took for case, (took, _) in best.items()},
        "chosen": {case: name for case, (_, name) in best.items()},
        "error": max(errors),
    }


def _error(trial: Trial) -> float:
    rows = torch.as_tensor(trial.calls[0]())[: len(trial.expected)].float()
    return float((rows - trial.expected).norm() / trial.expected.norm())


def _median_seconds(calls: Sequence[Callable[[], Any]], budget: float) -> float:
    turns = cycle([*calls[1:], calls[0]])
    times: list[float] = []
    end = time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < end:
        call = next(turns)
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return median(times)
