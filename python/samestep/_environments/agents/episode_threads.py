"""Episodes on threads of this process, for a program that cannot be sent to another."""

import copy
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from samestep._environments.agents import requests
from samestep._environments.agents.programs import Interface, Program, Session
from samestep._environments.agents.requests import Answer, Request
from samestep._environments.episodes import Episode
from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._environments.threads import awaited_here
from samestep._errors import InputError

_CLOSE_GRACE_S = 3  # For the close() of episodes that are open when the run ends.


class EpisodeThreads:
    """As EpisodePool. An episode keeps one thread, which some connections insist on."""

    def __init__(
        self, key: str, program: Program, timeout_s: float | None, deliver: Callable[[Answer], None]
    ) -> None:
        self._key, self._program, self._timeout_s, self._deliver = key, program, timeout_s, deliver
        self._inboxes: dict[int, SimpleQueue[Request | None]] = {}
        self._threads: set[threading.Thread] = set()
        self.files_read: set[str] = set()

    def __enter__(self) -> Interface:
        if isinstance(loaded := requests.load(self._program, awaited_here), str):
            raise InputError(f"{self._key} could not be loaded: {loaded}")
        return loaded

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + _CLOSE_GRACE_S
        for thread in [*self._threads]:
            thread.join(max(deadline - time.monotonic(), 0))

    def ask(self, episode: Episode, method: str, argument: Any) -> None:
        if episode.ticket not in self._inboxes:
            inbox = self._inboxes[episode.ticket] = SimpleQueue()
            self._threads.add(thread := threading.Thread(target=self._run, args=(inbox,)))
            thread.daemon = True
            thread.start()
        # A group's episodes share their row, which one of them may change.
        self._inboxes[episode.ticket].put(Request(episode.ticket, method, copy.deepcopy(argument)))

    def release(self, episode: Episode) -> None:
        if inbox := self._inboxes.pop(episode.ticket, None):
            inbox.put(None)

    def _run(self, inbox: SimpleQueue[Request | None]) -> None:
        session = Session(self._program, awaited_here)
        while request := inbox.get():
            self._answer_in_time(session, request)
        requests.close(session, self._program.name)
        self._threads.discard(threading.current_thread())

    def _answer_in_time(self, session: Session, request: Request) -> None:
        name, seconds = self._program.name, self._timeout_s or threading.TIMEOUT_MAX
        answered = threading.Lock()  # By the session or the timer, and never both.

        def deliver(answer: Answer) -> None:
            if answered.acquire(blocking=False):
                self._deliver(answer)

        late = Answer(request.ticket, None, f"{name} {TIMED_OUT} of {seconds:g} s")
        timer = threading.Timer(seconds, deliver, [late])
        timer.daemon = True
        timer.start()
        deliver(requests.answer(session, name, request))
        timer.cancel()
