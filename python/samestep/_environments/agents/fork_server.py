"""The worker that loads a program once, forks a process for each episode, and keeps deadlines.

It has one thread, so that forking is safe, and it runs none of the user's code after loading.
"""

import asyncio
import contextlib
import gc
import json
import os
import pickle
import selectors
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from samestep._core.descriptors import raise_open_file_limit
from samestep._environments.agents.episode_process import run_episode
from samestep._environments.agents.programs import Program
from samestep._environments.agents.requests import CLOSE, Answer, Request, load
from samestep._environments.rewards.child import awaited
from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._environments.rewards.files_read import record_files_read
from samestep._processes import Channel, Fork, describe_exit

_SEND_TIMEOUT_S = 5  # Ample, as a process is only written to while it waits to read.


def serve_episodes(program: Program, timeout_s: float | None, parent: Channel) -> None:
    # An event loop would not survive a fork, so this one is closed first.
    with record_files_read() as files_read, contextlib.closing(asyncio.Runner()) as runner:
        loaded = load(program, partial(awaited, runner=runner))
    if isinstance(loaded, str):
        return parent.send(loaded)
    parent.send((loaded, files_read))
    _prepare_to_fork()
    _ForkServer(program, timeout_s, parent).run()
    parent.close()


def _prepare_to_fork() -> None:
    raise_open_file_limit()
    if "numpy" in sys.modules:
        import numpy.random  # noqa: F401 (it loads on first use, which would be in each episode)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The user's handler might reap the episodes.
    sys.stderr.flush()
    gc.freeze()  # Or a collection in an episode would copy every page.


@dataclass
class _Process:
    fork: Fork
    received: bytearray = field(default_factory=bytearray)
    asked: bool = True  # The parent waits for an answer.
    released: bool = False  # The parent has finished with the episode.


class _ForkServer:
    def __init__(self, program: Program, timeout_s: float | None, parent: Channel) -> None:
        self._program = program
        self._timeout_s = timeout_s
        self._parent = parent
        self._selector = selectors.DefaultSelector()
        self._processes: dict[int, _Process] = {}
        self._queued: dict[int, Request] = {}  # First requests, waiting for a process.
        self._failures: dict[int, str] = {}  # Why the process of an open episode ended.
        self._deadlines: dict[int, float] = {}  # The earliest is first.
        self._full = False  # The system refused a process or a descriptor.
        self._closing = False

    def run(self) -> None:
        self._selector.register(self._parent, selectors.EVENT_READ)
        while self._processes or not self._closing:
            now = time.monotonic()  # Read first, so that our own delay makes no answer late.
            for key, _ in self._selector.select(self._select_timeout(now)):
                if key.data is None:
                    self._handle(self._parent.recv())
                elif key.data in self._processes:
                    self._receive(key.data)
            self._enforce_deadlines(now)
            if self._queued and not self._full:
                self._start(next(iter(self._queued.values())))

    def _select_timeout(self, now: float) -> float | None:
        if self._queued and not self._full:
            return 0
        return next((deadline - now for deadline in self._deadlines.values()), None)

    def _handle(self, request: Request | None) -> None:
        if request is None:
            self._closing = True
            for ticket in [*self._queued, *self._processes]:
                self._release(ticket)
        elif request.method == CLOSE:
            self._release(request.ticket)
        elif request.seed is not None:
            self._queued[request.ticket] = request
        elif request.ticket in self._processes:
            self._processes[request.ticket].asked = True
            self._send(request)
        else:
            self._fail(request.ticket, self._failures.get(request.ticket, "lost its process"))

    def _start(self, request: Request) -> None:
        try:
            fork = Fork(partial(self._run_in_fork, request))
        except OSError as error:
            if self._processes:  # The episode waits for one of them to end.
                self._full = True
                return
            self._fail(request.ticket, f"could not be given a process: {error}")
        else:
            fork.link.settimeout(_SEND_TIMEOUT_S)
            self._processes[request.ticket] = _Process(fork)
            self._selector.register(fork.link, selectors.EVENT_READ, request.ticket)
            self._set_deadline(request.ticket)
        del self._queued[request.ticket]

    def _run_in_fork(self, request: Request, link: socket.socket) -> NoReturn:
        self._selector.close()
        for process in self._processes.values():
            os.close(process.fork.link.fileno())
        run_episode(self._program, request, link)

    def _send(self, request: Request) -> None:
        self._set_deadline(request.ticket)
        try:
            self._processes[request.ticket].fork.link.sendall(pickle.dumps(request))
        except OSError:
            self._stop(request.ticket)

    def _receive(self, ticket: int) -> None:
        process = self._processes[ticket]
        try:
            data = process.fork.link.recv(1 << 16)
            process.received += data
            answer = Answer(*json.loads(process.received)) if data.endswith(b"\n") else None
        except (OSError, ValueError, TypeError):
            data = b""
        if not data:
            self._stop(ticket)
        elif answer and process.asked:
            process.received.clear()
            process.asked = False
            self._deadlines.pop(ticket, None)
            if process.released:
                self._send(Request(ticket, CLOSE))
            else:
                self._parent.send(answer)

    def _release(self, ticket: int) -> None:
        self._queued.pop(ticket, None)
        if (process := self._processes.get(ticket)) and not process.released:
            process.released = True
            if not process.asked:
                self._send(Request(ticket, CLOSE))
        self._failures.pop(ticket, None)

    def _set_deadline(self, ticket: int) -> None:
        if self._timeout_s is not None:
            self._deadlines[ticket] = time.monotonic() + self._timeout_s

    def _enforce_deadlines(self, now: float) -> None:
        while self._deadlines and self._deadlines[ticket := next(iter(self._deadlines))] < now:
            self._stop(ticket, f"{TIMED_OUT} of {self._timeout_s:g} s")

    def _stop(self, ticket: int, failure: str = "") -> None:
        process = self._processes.pop(ticket)
        self._deadlines.pop(ticket, None)
        self._selector.unregister(process.fork.link)
        self._full = False
        status = process.fork.stop()
        if not process.released:
            self._failures[ticket] = failure or f"ended its process ({describe_exit(status)})"
            if process.asked:
                self._fail(ticket, self._failures[ticket])

    def _fail(self, ticket: int, failure: str) -> None:
        self._parent.send(Answer(ticket, None, f"{self._program.name} {failure}"))
