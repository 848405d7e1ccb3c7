"""Calls the async reward functions on all waiting groups at once, before the others are called.

Judges spend their time waiting, so cores are no limit to them. A group whose call fails is tried
again while no other runs, so a crash or a rate limit that it shared with them costs it nothing.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from samestep._environments.rewards.calls import Answered, Call
from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._environments.rewards.weighted_sum import Group

Futures = dict[int, Future[Any]]  # By function.


@dataclass
class ConcurrentCalls:
    starters: Mapping[int, Callable[[Call], Future[Any]]]  # By function.
    most_samples: int | None
    timeout_s: float | None
    is_wanted: Callable[[Group], bool]
    forward: Callable[[Group], None]  # Gets each group, with these functions' answers.
    on_timeout: Callable[[], None] | None

    def __post_init__(self) -> None:
        self._waiting: deque[Group] = deque()
        self._failed: deque[Group] = deque()
        self._running: list[tuple[Group, Futures]] = []
        self._events: SimpleQueue[Group | Future[Any] | None] = SimpleQueue()
        self._last_progress = time.monotonic()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, group: Group) -> None:
        self._events.put(group)

    def close(self) -> None:
        self._events.put(None)
        self._thread.join()
        self._cancel_all()

    def _run(self) -> None:
        while True:
            try:
                event = self._events.get(timeout=self._seconds_left())
            except Empty:
                self._cancel_all()
                if self.on_timeout:
                    self.on_timeout()
            else:
                if event is None:
                    return
                if isinstance(event, Group):
                    self._waiting.append(event)
                else:
                    self._last_progress = time.monotonic()
            self._collect_finished()
            self._admit()

    def _seconds_left(self) -> float | None:
        """Calls may be queueing for a semaphore, so they are late only once none makes headway."""
        if not self._running or self.timeout_s is None:
            return None
        return max(self._last_progress + self.timeout_s - time.monotonic(), 0)

    def _cancel_all(self) -> None:
        for _, futures in self._running:
            for future in futures.values():
                future.cancel()

    def _collect_finished(self) -> None:
        running, self._running = self._running, []
        for group, futures in running:
            if not all(future.done() for future in futures.values()):
                self._running.append((group, futures))
                continue
            new = {n: [*group.answers.get(n, ()), self._answer(x)] for n, x in futures.items()}
            answered = group._replace(answers={**group.answers, **new})
            if _failures_of(answered) and not group.answers:
                self._failed.append(answered)
            else:
                self.forward(answered)

    def _answer(self, future: Future[Any]) -> Any:
        return f"{TIMED_OUT} of {self.timeout_s:g} s" if future.cancelled() else future.result()

    def _admit(self) -> None:
        while self._failed and not self._running:
            group = self._failed.popleft()
            self._start(group, _failures_of(group))
        if self._failed or any(group.answers for group, _ in self._running):
            return
        while self._waiting and (self._waiting[0].size <= self._room() or not self._running):
            self._start(self._waiting.popleft(), self.starters)

    def _room(self) -> float:
        if self.most_samples is None:
            return math.inf
        return self.most_samples - sum(group.size for group, _ in self._running)

    def _start(self, group: Group, functions: Iterable[int]) -> None:
        if not self.is_wanted(group):
            return
        if not self._running:
            self._last_progress = time.monotonic()
        futures = {number: self.starters[number](group.call(number)) for number in functions}
        self._running.append((group, futures))
        for future in futures.values():
            future.add_done_callback(self._events.put)


def _failures_of(group: Group) -> list[int]:
    """The functions whose latest answer leaves a sample without a score."""

    def has_failed(answer: Answered | str) -> bool:
        return isinstance(answer, str) or any(isinstance(x, str) for x in answer.replies)

    return [number for number, answers in group.answers.items() if has_failed(answers[-1])]
