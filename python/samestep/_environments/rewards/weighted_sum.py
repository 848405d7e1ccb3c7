"""Calls the reward functions on a group, and adds up each sample's weighted scores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from samestep._environments.rewards.child import Call, Reply, Signature
from samestep._environments.rewards.failure_log import FailureLog


class Score(float):
    """A sample's weighted sum, which remembers what each function gave, before its weight."""

    by_function: dict[str, float]
    weights: dict[str, float]

    def __new__(cls, by_function: dict[str, float], weights: dict[str, float]) -> Self:
        score = super().__new__(cls, sum(weights[name] * x for name, x in by_function.items()))
        score.by_function, score.weights = by_function, weights
        return score


class GroupResult(NamedTuple):
    ticket: int
    scores: list[Score | None]  # None is an unscored sample.
    error: str | None  # The first failure that cost a score, or else the first that was retried.


class Group(NamedTuple):
    ticket: int
    per_sample: dict[str, list[Any]]
    per_group: dict[str, Any]


class WeightedSum:
    """Scores one group. `call` gives a function's replies, or raises."""

    def __init__(
        self, group: Group, call: Callable[[Call], list[Reply]], failures: FailureLog
    ) -> None:
        self._group = group
        self._call = call
        self._failures = failures
        self._samples = range(len(group.per_sample["completions"]))
        self._first_failure: str | None = None

    def result(self, weights: dict[str, float], functions: list[Signature]) -> GroupResult:
        """`weights` has an entry for each function in turn, under its name in metrics."""
        given: list[dict[str, float]] = [{} for _ in self._samples]
        lost: dict[int, str] = {}
        for number, (name, function) in enumerate(zip(weights, functions, strict=True)):
            if len(lost) == len(given):
                break
            for i, reply in enumerate(self._replies(number, function)):
                if isinstance(reply, str):
                    lost.setdefault(i, f"{function.name} {reply}")
                elif reply is not None:
                    given[i][name] = reply
        for i in self._samples:
            if not given[i]:
                lost.setdefault(i, "every reward function returned None for a sample")
        scores = [None if i in lost else Score(given[i], weights) for i in self._samples]
        return GroupResult(
            self._group.ticket, scores, next(iter(lost.values()), self._first_failure)
        )

    def _replies(self, number: int, function: Signature) -> list[Reply]:
        replies = self._attempt(number, function, self._samples)
        if not any(isinstance(reply, str) for reply in replies):
            return replies
        if function.is_built_in:
            return [self._attempt(number, function, [i])[0] for i in self._samples]
        # A user's function may compare the samples, so a part of the group would score differently.
        return self._attempt(number, function, self._samples)

    def _attempt(self, number: int, function: Signature, samples: Sequence[int]) -> list[Reply]:
        picked = {name: [row[i] for i in samples] for name, row in self._group.per_sample.items()}
        try:
            replies = self._call(Call(number, picked, self._group.per_group))
        except Exception as error:
            replies = [str(error)] * len(samples)
        if failure := next((reply for reply in replies if isinstance(reply, str)), None):
            failure = f"{function.name} {failure}"
            self._first_failure = self._first_failure or failure
            self._failures.add(f"The reward {failure}", "A call that fails is tried once more.")
        return replies
