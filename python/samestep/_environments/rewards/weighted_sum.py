"""Calls the reward functions on a group, and adds up each sample's weighted scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from samestep._environments.notes import Notes
from samestep._environments.rewards.calls import Answered, Call, Reply, Signature, TrainerState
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
    notes: Sequence[Notes] = ()  # For each sample, or for none.


class Group(NamedTuple):
    ticket: int
    per_sample: dict[str, list[Any]]
    per_group: dict[str, Any]
    state: TrainerState
    earned: Sequence[Mapping[str, float]] = ()  # By each sample's episode, under its class's name.
    answers: Mapping[int, list[Answered | str]] = {}  # Of the async functions, for each attempt.

    @property
    def size(self) -> int:
        return len(self.per_sample["completions"])

    def call(self, function: int, samples: Sequence[int] | None = None) -> Call:
        chosen = samples or range(self.size)
        picked = {name: [row[i] for i in chosen] for name, row in self.per_sample.items()}
        return Call(function, picked, self.per_group, self.state)


class WeightedSum:
    """Scores one group. `call` gives a function's answer, or raises."""

    def __init__(
        self, group: Group, call: Callable[[Call], Answered], failures: FailureLog
    ) -> None:
        self._group = group
        self._call = call
        self._failures = failures
        self._samples = range(group.size)
        self._known = {number: [*answers] for number, answers in group.answers.items()}
        self._notes = [Notes() for _ in self._samples]
        self._first_failure: str | None = None

    def result(self, weights: dict[str, float], functions: list[Signature]) -> GroupResult:
        """`weights` has an entry for each function in turn, under its name in metrics."""
        given = [dict(each) for each in self._group.earned] or [{} for _ in self._samples]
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
        weights = {name: 1.0 for each in self._group.earned for name in each} | weights
        scores = [None if i in lost else Score(given[i], weights) for i in self._samples]
        error = next(iter(lost.values()), self._first_failure)
        return GroupResult(self._group.ticket, scores, error, self._notes)

    def _replies(self, number: int, function: Signature) -> list[Reply]:
        replies = self._attempt(number, function, self._samples)
        if not any(isinstance(reply, str) for reply in replies):
            return replies
        if function.is_built_in:
            return [self._attempt(number, function, [i])[0] for i in self._samples]
        # A user's function may compare the samples, so a part of the group would score differently.
        return self._attempt(number, function, self._samples)

    def _attempt(self, number: int, function: Signature, samples: Sequence[int]) -> list[Reply]:
        try:
            known = self._known.get(number)
            found = known.pop(0) if known else self._call(self._group.call(number, samples))
        except Exception as error:
            found = str(error)
        replies, notes = Answered([found] * len(samples), []) if isinstance(found, str) else found
        for i, each in zip(samples, notes, strict=False):
            self._notes[i].add(each)
        if failure := next((reply for reply in replies if isinstance(reply, str)), None):
            failure = f"{function.name} {failure}"
            self._first_failure = self._first_failure or failure
            self._failures.add(f"The reward {failure}", "A call that fails is tried once more.")
        return replies
