"""Scores groups in the background, each with the reward functions of its environment."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from samestep._core.cores import count_cores
from samestep._core.paths import Locate
from samestep._core.values import as_list, dig, name_of
from samestep._environments.rewards.calls import ENVIRONMENTS, HELPERS, TrainerState
from samestep._environments.rewards.failure_log import FailureLog, Notify
from samestep._environments.rewards.function_set import Caller, FunctionSet
from samestep._environments.rewards.loaders import loader_for
from samestep._environments.rewards.weighted_sum import Group, GroupResult, WeightedSum

if TYPE_CHECKING:
    from samestep._data import Example

_USERS_OWN = {"python", "agent"}
_MATH_CHECKERS = {
    "hf_math_verify": "samestep.rewards:math",
    "dapo_math_verify": "samestep._environments.rewards.answers:dapo",
}


class Scorer:
    """The workers of the environments in `env_names`, which run while this context is entered.

    Other threads call `deliver` with each result, and by default that keeps it for `collect`.
    They also tell `notify` of failures.
    """

    def __init__(
        self,
        env: dict[str, Any],
        env_names: set[str],
        *,
        locate: Locate,
        notify: Notify | None = None,
    ) -> None:
        self._env, self._notify = env, notify
        self.functions = {
            name: _configure(name, env.get(name) or {}, locate) for name in sorted(env_names)
        }
        self._finished: SimpleQueue[GroupResult] = SimpleQueue()
        self.deliver: Callable[[GroupResult], None] = self._finished.put
        self.failures = FailureLog(notify)
        self.state = TrainerState()  # For the groups that are submitted from now on.
        self._wanted: set[int] = set()  # The tickets of the queued groups that are not abandoned.
        self.files_read: set[str] = set()  # By the functions, as they loaded.

    def __enter__(self) -> Self:
        cores = max(1, count_cores() // max(1, len(self.functions)))
        with ExitStack() as stack:
            for name, each in self.functions.items():
                count = min(dig(self._env, name, "num_workers") or cores, cores)
                each.start(stack, count, functools.partial(self._score, each))
            for name, each in self.functions.items():
                each.finish_starting(stack, f"env.{name}: the reward", self._is_wanted)
                self.files_read |= each.files_read
                for loader in each.loaders:
                    if loader.why_local and self._notify:
                        self._notify(loader.describe_local())
            self._running = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.close()

    def check(self, example: "Example", has_environment: bool = False) -> None:
        """Refuses an example that lacks a column which one of its reward functions requires."""
        given = {*_per_group(example), "completions", "completion_ids", *HELPERS}
        if example.answer is None and "answer" not in example.columns:
            given.remove("answer")
        for signature in self.functions[example.env_name].signatures:
            signature.check("reward", given | {ENVIRONMENTS} if has_environment else given)

    def submit(
        self,
        ticket: int,
        example: "Example",
        completions: Sequence[str | list[dict[str, Any]]],
        completion_ids: list[list[int]],
        snapshots: Sequence[str] = (),
        earned: Sequence[Mapping[str, float]] = (),
    ) -> None:
        """Queues one prompt's group. Never blocks. A completion is text or messages. Episodes may
        have `snapshots` of their environments, and rewards `earned` there."""
        plain = isinstance(example.prompt, str)
        replies = [
            [{"role": "assistant", "content": c}] if isinstance(c, str) and not plain else c
            for c in completions
        ]
        per_sample: dict[str, Any] = {"completions": replies, "completion_ids": completion_ids}
        if any(snapshots):
            per_sample[ENVIRONMENTS] = snapshots
        group = Group(ticket, per_sample, _per_group(example), self.state, earned)
        self._wanted.add(ticket)
        self.functions[example.env_name].submit(group)

    def abandon_all(self) -> None:
        """The queued groups are not scored. Those that have begun still are."""
        self._wanted.clear()

    def collect(self, wait_s: float) -> list[GroupResult]:
        """The groups that have finished, in any order. Waits at most `wait_s` for the first."""
        results = []
        try:
            results.append(self._finished.get(timeout=max(wait_s, 0)))
            while True:
                results.append(self._finished.get_nowait())
        except Empty:
            return results

    def _is_wanted(self, group: Group) -> bool:
        return group.ticket in self._wanted

    def _score(self, functions: FunctionSet, group: Group, call: Caller) -> None:
        if self._is_wanted(group):
            self._wanted.discard(group.ticket)
            total = WeightedSum(group, call, self.failures)
            self.deliver(total.result(functions.weights, functions.signatures))


def answer_of(example: "Example") -> Any:
    """What a reward or an environment gets as `answer`.

    Where the recipe says which column holds the answer, the row's `answer` is already that one.
    """
    column = example.columns.get("answer") if example.env_name in _USERS_OWN else None
    return example.answer if column is None else column


def _per_group(example: "Example") -> dict[str, Any]:
    columns = example.columns if example.env_name in _USERS_OWN else {}
    return {**columns, "answer": answer_of(example), "prompts": example.prompt}


def names_of(rewards: Sequence[Any]) -> list[str]:
    """The functions' names in metrics. A second `score` is `score_2`."""
    names: list[str] = []
    for stem in map(name_of, rewards):
        numbered = (f"{stem}_{number}" for number in range(2, len(rewards) + 1))
        names.append(next(name for name in (stem, *numbered) if name not in names))
    return names


def rewards_of(env_name: str, settings: dict[str, Any]) -> list[Any]:
    if env_name == "math":
        return [_MATH_CHECKERS[settings.get("math_verify_impl") or "hf_math_verify"]]
    return as_list(settings.get("reward"))


def _configure(name: str, settings: dict[str, Any], locate: Locate) -> FunctionSet:
    rewards = rewards_of(name, settings)
    if name == "math":
        checker = settings.get("math_verify_impl") or "hf_math_verify"
        loaders = [loader_for(rewards[0], "env.math", lambda _: None)._replace(name=checker)]
    else:
        loaders = [loader_for(each, f"env.{name}.reward", locate) for each in rewards]
    weights = map(float, settings.get("reward_weights") or [1.0] * len(loaders))
    return FunctionSet(loaders, dict(zip(names_of(rewards), weights, strict=True)), settings)
