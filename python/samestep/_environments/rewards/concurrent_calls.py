"""Calls the async reward functions on all waiting groups at once, before the others are called.

Judges spend their time waiting, so cores are no limit to them. A call that fails here is tried
again by itself, so a crash or a rate limit that it shared with the others costs it nothing.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from samestep._environments.rewards.calls import Call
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
    _waiting: deque[Group] = field(default_factory=deque, init=False)
    _running: list[tuple[Group, Futures]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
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
                if isinstance(event, Future) or not self._running:
                    self._last_progress = time.monotonic()
            self._forward_finished()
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

    def _forward_finished(self) -> None:
        running, self._running = self._running, []
        for group, futures in running:
            if all(future.done() for future in futures.values()):
                answers = {number: self._answer(future) for number, future in futures.items()}
                self.forward(group._replace(first_answers=answers))
            else:
                self._running.append((group, futures))

    def _answer(self, future: Future[Any]) -> Any:
        return f"{TIMED_OUT} of {self.timeout_s:g} s" if future.cancelled() else future.result()

    def _admit(self) -> None:
        room = (self.most_samples or math.inf) - sum(group.size for group, _ in self._running)
        while self._waiting and (self._waiting[0].size <= room or not self._running):
            if not self.is_wanted(group := self._waiting.popleft()):
                continue
            futures = {number: start(group.call(number)) for number, start in self.starters.items()}
            self._running.append((group, futures))
            room -= group.size
            for future in futures.values():
                future.add_done_callback(self._events.put)
