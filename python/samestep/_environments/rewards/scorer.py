"""Scores groups in the background. Each worker process has a thread here that waits on it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from samestep._core.cores import count_cores
from samestep._core.paths import Locate
from samestep._core.values import as_list
from samestep._environments.rewards.child import serve_rewards
from samestep._environments.rewards.failure_log import FailureLog, Notify
from samestep._environments.rewards.loaders import Loader, loader_for
from samestep._environments.rewards.weighted_sum import Group, GroupResult, WeightedSum
from samestep._environments.rewards.worker import Worker
from samestep._errors import InputError

if TYPE_CHECKING:
    from samestep._data import Example

_USERS_OWN = {"python", "agent"}
_MATH_CHECKERS = {
    "hf_math_verify": "samestep.rewards:math",
    "dapo_math_verify": "samestep._environments.rewards.answers:dapo",
}


@dataclass
class _Environment:
    loaders: list[Loader]
    weights: dict[str, float]  # By each function's name in metrics.
    num_workers: int
    timeout_s: float | None
    workers: list[Worker] = field(default_factory=list)
    waiting: SimpleQueue[Group | None] = field(default_factory=SimpleQueue)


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
        reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        notify: Notify | None = None,
    ) -> None:
        cores = max(1, count_cores() // max(1, len(env_names)))
        self._environments = {
            name: _configure(name, env.get(name) or {}, reward, cores, locate)
            for name in sorted(env_names)
        }
        self._finished: SimpleQueue[GroupResult] = SimpleQueue()
        self.deliver: Callable[[GroupResult], None] = self._finished.put
        self.failures = FailureLog(notify)
        self._wanted: set[int] = set()  # The tickets of the queued groups that are not abandoned.
        self.files_read: set[str] = set()  # By the functions, as they loaded.

    def __enter__(self) -> Self:
        try:
            for each in self._environments.values():
                serve = functools.partial(serve_rewards, each.loaders)
                work = functools.partial(self._score_groups, each)
                each.workers += (
                    Worker(serve, each.timeout_s, work) for _ in range(each.num_workers)
                )
            for name, each in self._environments.items():
                for worker in each.workers:
                    worker.wait_until_loaded(f"env.{name}: the reward")
                    self.files_read |= worker.files_read
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        workers = [
            (each, worker) for each in self._environments.values() for worker in each.workers
        ]
        for environment, worker in workers:
            worker.cancel()
            environment.waiting.put(None)
        for _, worker in workers:
            worker.join()

    def check(self, example: "Example") -> None:
        """Refuses an example that lacks a column which one of its reward functions requires."""
        given = {*_per_group(example), "completions", "completion_ids"}
        if example.answer is None and "answer" not in example.columns:
            given.remove("answer")
        for signature in self._environments[example.env_name].workers[0].loaded:
            signature.check("reward", given)

    def submit(
        self,
        ticket: int,
        example: "Example",
        completions: Sequence[str | list[dict[str, Any]]],
        completion_ids: list[list[int]],
    ) -> None:
        """Queues one prompt's group. Never blocks. A completion is text or messages."""
        plain = isinstance(example.prompt, str)
        replies = [
            [{"role": "assistant", "content": c}] if isinstance(c, str) and not plain else c
            for c in completions
        ]
        per_sample: dict[str, Any] = {"completions": replies, "completion_ids": completion_ids}
        group = Group(ticket, per_sample, _per_group(example))
        self._wanted.add(ticket)
        self._environments[example.env_name].waiting.put(group)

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

    def _score_groups(self, environment: _Environment, worker: Worker) -> None:
        while group := environment.waiting.get():
            if group.ticket in self._wanted:
                self._wanted.discard(group.ticket)
                total = WeightedSum(group, worker.call, self.failures)
                self.deliver(total.result(environment.weights, worker.loaded))


def answer_of(example: "Example") -> Any:
    """What a reward or an environment gets as `answer`.

    Where the recipe says which column holds the answer, the row's `answer` is already that one.
    """
    column = example.columns.get("answer") if example.env_name in _USERS_OWN else None
    return example.answer if column is None else column


def _per_group(example: "Example") -> dict[str, Any]:
    columns = example.columns if example.env_name in _USERS_OWN else {}
    return {**columns, "answer": answer_of(example), "prompts": example.prompt}


def _names_of(rewards: Sequence[Any]) -> list[str]:
    """The functions' own names. A second `score` is `score_2`."""
    names: list[str] = []
    for reward in rewards:
        while isinstance(reward, functools.partial):
            reward = reward.func
        own = reward if isinstance(reward, str) else getattr(reward, "__name__", None)
        stem = (own or type(reward).__name__).rpartition(":")[2].strip("<>")
        numbered = (f"{stem}_{number}" for number in range(2, len(rewards) + 1))
        names.append(next(name for name in (stem, *numbered) if name not in names))
    return names


def _configure(
    name: str, settings: dict[str, Any], reward: Any, cores: int, locate: Locate
) -> _Environment:
    if name == "math":
        checker = settings.get("math_verify_impl") or "hf_math_verify"
        rewards = [_MATH_CHECKERS[checker]]
        loader = loader_for(rewards[0], "env.math", lambda _: None)
        loaders = [loader._replace(name=checker)]
    else:
        rewards = as_list(reward or settings.get("reward"))
        if not rewards:  # Only an empty list that was passed to `train` comes here.
            raise InputError(f"env.{name}.reward is not set. Name a function, as rewards.py:score.")
        loaders = [loader_for(each, f"env.{name}.reward", locate) for each in rewards]

    weights = settings.get("reward_weights") or [1.0] * len(loaders)
    if len(weights) != len(loaders):
        raise InputError(
            f"env.{name}.reward_weights has {len(weights)} entries and reward has {len(loaders)}. "
            "Give each function one weight."
        )
    workers = min(settings.get("num_workers") or cores, cores)
    by_name = dict(zip(_names_of(rewards), map(float, weights), strict=True))
    return _Environment(loaders, by_name, workers, settings.get("timeout_s", 60))
