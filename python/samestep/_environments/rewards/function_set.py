"""One environment's reward functions, with the processes and threads that run them."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

from samestep._environments.rewards.async_worker import AsyncWorker
from samestep._environments.rewards.calls import Call, Signature
from samestep._environments.rewards.child import serve_rewards
from samestep._environments.rewards.concurrent_calls import ConcurrentCalls
from samestep._environments.rewards.loaders import Loader
from samestep._environments.rewards.local import LocalFunctions
from samestep._environments.rewards.weighted_sum import Group
from samestep._environments.rewards.worker import Worker

Caller = Callable[[Call], Any]


class FunctionSet:
    """Each worker process has a thread here, which takes a group and calls `score` on it."""

    def __init__(
        self, loaders: list[Loader], weights: dict[str, float], settings: dict[str, Any]
    ) -> None:
        self.weights = weights  # By each function's name in metrics.
        self.loaders = loaders
        self.signatures: list[Signature] = []
        self.files_read: set[str] = set()  # By the functions, as they loaded.
        self.workers: list[Worker] = []
        self._settings, self._timeout_s = settings, settings.get("timeout_s", 60)
        self._remote = {n: loader for n, loader in enumerate(loaders) if not loader.why_local}
        self._waiting: SimpleQueue[Group | None] = SimpleQueue()
        self.submit: Callable[[Group], None] = self._waiting.put

    def start(self, stack: ExitStack, count: int, score: Callable[[Group, Caller], None]) -> None:
        """Starts so many workers, without waiting for them. `stack` stops them."""
        local = {n: loader for n, loader in enumerate(self.loaders) if loader.why_local}
        self._local = LocalFunctions(local, self._timeout_s)
        stack.callback(self._stop)
        serve = functools.partial(serve_rewards, self._remote)
        work = functools.partial(self._score_groups, score)
        self.workers += (Worker(serve, self._timeout_s, work) for _ in range(count))

    def finish_starting(
        self, stack: ExitStack, subject: str, is_wanted: Callable[[Group], bool]
    ) -> None:
        """`subject` begins an error's message."""
        for worker in self.workers:
            worker.wait_until_loaded(subject)
            self.files_read |= worker.files_read
        found = self.workers[0].loaded | self._local.signatures
        self.signatures = [found[number] for number in range(len(self.loaders))]
        numbers = [number for number, each in enumerate(self.signatures) if each.is_async]
        if not numbers:
            return
        starters = dict.fromkeys(numbers, self._local.start)
        on_timeout = None
        if remote := {number: self._remote[number] for number in numbers if number in self._remote}:
            stack.callback((process := AsyncWorker(remote)).close)
            process.worker.wait_until_loaded(subject)
            starters |= dict.fromkeys(remote, process.start)
            on_timeout = process.kill
        limits = self._settings.get("concurrency"), self._timeout_s
        calls = ConcurrentCalls(starters, *limits, is_wanted, self._waiting.put, on_timeout)
        stack.callback(calls.close)
        self.submit = calls.submit

    def _score_groups(self, score: Callable[[Group, Caller], None], worker: Worker) -> None:
        def call(request: Call) -> Any:
            return (worker if request.function in self._remote else self._local).call(request)

        while group := self._waiting.get():
            score(group, call)

    def _stop(self) -> None:
        self._local.cancel()
        for worker in self.workers:
            worker.cancel()
            self._waiting.put(None)
        for worker in self.workers:
            worker.join()
