"""The results, as a Markdown table whose columns line up."""

import statistics
from collections.abc import Callable, Iterable

from gates.results import Result
from gates.rows import Row

Figure = tuple[str, Callable[[Iterable[float]], float], str]


def _last(values: Iterable[float]) -> float:
    return [*values][-1]


_FIGURES: dict[str, Figure] = {
    "Steps": ("train/loss", lambda values: len([*values]), "d"),
    "Max gap": ("train/max_logprob_gap", max, ".2g"),
    "Max mpe": ("train/token_mult_prob_error", max, ".4f"),
    "Median kl": ("train/gen_kl_error", statistics.median, ".2g"),
    "First reward": ("train/reward", lambda values: next(iter(values)), ".2f"),
    "Last reward": ("train/reward", _last, ".2f"),
    "Accuracy": ("validation/accuracy", _last, ".2f"),
}


def render(results: list[tuple[Row, Result]]) -> str:
    lines = [["Row", "Model", "Task", *_FIGURES, "Verdict", "Seconds"]]
    lines += [_cells(row, result) for row, result in results]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    reasons = [f"- {row.name}: {note}" for row, result in results for note in _notes(result)]
    passed = sum(result.passed for _, result in results)
    minutes = sum(result.seconds for _, result in results) / 60
    summary = f"{passed} of {len(results)} rows passed, in {minutes:.1f} minutes."
    return "\n".join([*table, "", summary, *reasons])


def verdict(result: Result) -> str:
    return "pass" if result.passed else "ERROR" if result.error else "FAIL"


def _notes(result: Result) -> list[str]:
    return [result.error] if result.error else result.failures


def _cells(row: Row, result: Result) -> list[str]:
    figures = [
        format(summarise(result.metrics[name].values()), form) if name in result.metrics else ""
        for name, summarise, form in _FIGURES.values()
    ]
    return [row.name, result.model, row.task, *figures, verdict(result), f"{result.seconds:.0f}"]
