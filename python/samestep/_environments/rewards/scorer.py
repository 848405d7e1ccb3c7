"""Scores groups in the background. Each worker process has a thread here that waits on it."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from samestep._core.cores import count_cores
from samestep._core.paths import Locate
from samestep._environments.rewards.child import Loaded, Signature, serve_rewards
from samestep._environments.rewards.failure_log import FailureLog, Notify
from samestep._environments.rewards.loaders import Loader, as_list, loader_for
from samestep._environments.rewards.weighted_sum import Function, Group, GroupResult, WeightedSum
from samestep._environments.rewards.worker import Worker
from samestep._errors import InputError
from samestep._processes import Cancellation, Cancelled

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
    functions: list[Function]
    num_workers: int
    timeout_s: float | None
    signatures: list[Signature] = field(default_factory=list)
    waiting: SimpleQueue[Group | None] = field(default_factory=SimpleQueue)


class Scorer:
    """The workers of the environments in `env_names`, which run while this context is entered.

    Results wait for `collect`, unless `deliver` is given, which other threads then call with each.
    They also tell `notify` of failures.
    """

    def __init__(
        self,
        env: dict[str, Any],
        env_names: set[str],
        *,
        locate: Locate,
        reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        deliver: Callable[[GroupResult], None] | None = None,
        notify: Notify | None = None,
    ) -> None:
        if reward is not None and not env_names & _USERS_OWN:
            raise InputError("No dataset uses the reward given. Set data.default.env_name: python.")
        cores = max(1, count_cores() // max(1, len(env_names)))
        self._environments = {
            name: _configure(name, env.get(name) or {}, reward, cores, locate)
            for name in sorted(env_names)
        }
        self._finished: SimpleQueue[GroupResult] = SimpleQueue()
        self._deliver = deliver or self._finished.put
        self._threads: list[threading.Thread] = []
        self.failures = FailureLog(notify)
        self._wanted: set[int] = set()  # The tickets of the queued groups that are not abandoned.
        self.files_read: set[str] = set()  # By the functions, as they loaded.

    def __enter__(self) -> Self:
        self._cancellation = Cancellation()
        try:
            starts = [
                (name, environment, self._launch(environment))
                for name, environment in self._environments.items()
                for _ in range(environment.num_workers)
            ]
            for name, environment, started in starts:
                if failure := started.exception():
                    raise InputError(f"env.{name}: the reward {failure}") from failure
                self._adopt(environment, started.result())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cancellation.cancel()
        for environment in self._environments.values():
            for _worker in range(environment.num_workers):
                environment.waiting.put(None)
        for thread in self._threads:
            thread.join()
        self._cancellation.close()

    def check(self, example: "Example") -> None:
        """Refuses an example that lacks a column which one of its reward functions requires."""
        given = {*_per_group(example), "completions", "completion_ids"}
        if example.answer is None and "answer" not in example.columns:
            given.remove("answer")
        for signature in self._environments[example.env_name].signatures:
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

    def _adopt(self, environment: _Environment, loaded: Loaded) -> None:
        environment.signatures = loaded.signatures
        environment.functions = [
            function._replace(scores_samples_apart=is_built_in)
            for function, is_built_in in zip(environment.functions, loaded.built_in, strict=True)
        ]
        self.files_read |= loaded.files_read

    def _launch(self, environment: _Environment) -> Future[Loaded]:
        started: Future[Loaded] = Future()
        thread = threading.Thread(target=self._tend, args=(environment, started), daemon=True)
        thread.start()
        self._threads.append(thread)
        return started

    def _tend(self, environment: _Environment, started: Future[Loaded]) -> None:
        serve = functools.partial(serve_rewards, environment.loaders)
        worker = Worker(serve, environment.timeout_s, self._cancellation)
        try:
            started.set_result(worker.start())
            while group := environment.waiting.get():
                if group.ticket in self._wanted:
                    self._wanted.discard(group.ticket)
                    total = WeightedSum(group, worker.call, self.failures)
                    self._deliver(total.result(environment.functions))
        except Cancelled:
            pass
        except Exception as error:  # Only starting can fail here. Later failures are results.
            started.set_exception(error)
        finally:
            worker.stop()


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
    name: str,
    settings: dict[str, Any],
    reward: Any,
    cores: int,
    locate: Locate,
) -> _Environment:
    if name == "math":
        checker = settings.get("math_verify_impl") or "hf_math_verify"
        if checker not in _MATH_CHECKERS:
            raise InputError(f"env.math.math_verify_impl must be {' or '.join(_MATH_CHECKERS)}.")
        rewards = [_MATH_CHECKERS[checker]]
        loader = loader_for(rewards[0], "env.math", lambda _: None)
        loaders = [loader._replace(name=checker)]
    elif name in _USERS_OWN:
        reward = reward or settings.get("reward")
        if not reward:
            raise InputError(f"env.{name}.reward is not set. Name a function, as rewards.py:score.")
        rewards = as_list(reward)
        loaders = [loader_for(each, f"env.{name}.reward", locate) for each in rewards]
    else:
        raise InputError(f"There is no environment {name!r}. Set env_name to math or python.")

    weights = settings.get("reward_weights") or [1.0] * len(loaders)
    if len(weights) != len(loaders):
        raise InputError(
            f"env.{name}.reward_weights has {len(weights)} entries and reward has {len(loaders)}. "
            "Give each function one weight."
        )
    workers = max(1, min(settings.get("num_workers") or cores, cores))
    sources = [loader.name for loader in loaders]
    functions = [*map(Function, _names_of(rewards), sources, map(float, weights))]
    return _Environment(loaders, functions, workers, settings.get("timeout_s", 60))
