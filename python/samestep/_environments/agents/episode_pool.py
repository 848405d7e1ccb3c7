"""A program's episodes as the training process sees them: requests that never block."""

import contextlib
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from samestep._environments.agents.fork_server import serve_episodes
from samestep._environments.agents.programs import Interface, Program
from samestep._environments.agents.requests import CLOSE, Answer, Request
from samestep._environments.episodes import Episode
from samestep._environments.rewards.worker import CallFailed, Worker
from samestep._processes import Channel

_CLOSE_GRACE_S = 3  # For the close() of episodes that are open when the run ends.


class EpisodePool:
    """Talks to a fork server, which has a process for each open episode.

    Entering returns what the program's `load` returned. Each `ask` gets one answer, delivered from
    another thread. One thread writes and one reads, so that a full channel cannot deadlock.
    """

    def __init__(
        self, key: str, program: Program, timeout_s: float | None, deliver: Callable[[Answer], None]
    ) -> None:
        self._key = key
        self._name = program.name
        self._serve = functools.partial(serve_episodes, program, timeout_s)
        self._deliver = deliver
        self._outbox: SimpleQueue[Request | None] = SimpleQueue()
        self._begun: set[int] = set()
        self._unanswered: dict[int, Request] = {}  # Whichever thread pops one answers it.
        self._broken = ""  # Why a lost worker could not be replaced.

    def __enter__(self) -> Interface:
        self._worker = Worker(self._serve, None, self._write)
        try:
            self._worker.wait_until_loaded(self._key)
        except BaseException:
            self.__exit__()
            raise
        self.files_read: set[str] = self._worker.files_read
        interface: Interface = self._worker.loaded
        return interface

    def __exit__(self, *_: object) -> None:
        self._worker.cancel()
        self._outbox.put(None)
        self._worker.join()

    def ask(self, episode: Episode, method: str, argument: Any) -> None:
        seed = None if episode.ticket in self._begun else episode.seed
        self._begun.add(episode.ticket)
        self._outbox.put(Request(episode.ticket, method, argument, seed))

    def release(self, episode: Episode) -> None:
        if episode.ticket in self._begun:
            self._begun.remove(episode.ticket)
            self._outbox.put(Request(episode.ticket, CLOSE))

    def _write(self, worker: Worker) -> None:
        self._start_reader(worker.channel)
        while request := self._outbox.get():
            self._send(request)
        with contextlib.suppress(OSError):
            worker.channel.send(None)
        self._reader.join(_CLOSE_GRACE_S)

    def _start_reader(self, channel: Channel) -> None:
        self._reader = threading.Thread(target=self._read, args=(channel,), daemon=True)
        self._reader.start()

    def _send(self, request: Request) -> None:
        if request.seed is not None and not self._reader.is_alive() and not self._broken:
            self._worker.stop()
            try:
                self._worker.start()
                self._start_reader(self._worker.channel)
            except (CallFailed, OSError) as failure:
                self._broken = f"{self._key} {failure}"
        if request.method == CLOSE:
            self._unanswered.pop(request.ticket, None)
        else:
            self._unanswered[request.ticket] = request
        try:
            self._worker.channel.send(request)
        except OSError:
            self._lose(request.ticket)

    def _read(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._answer(channel.recv())
        for ticket in list(self._unanswered):
            self._lose(ticket)

    def _lose(self, ticket: int) -> None:
        why = self._broken or f"the process that loaded {self._name} has ended"
        self._answer(Answer(ticket, None, why))

    def _answer(self, answer: Answer) -> None:
        if self._unanswered.pop(answer.ticket, None):
            self._deliver(answer)
