"""The worker that loads a program once, forks a process for each episode, and keeps deadlines.

It has one thread, so that forking is safe, and it runs none of the user's code after loading.
"""

import contextlib
import gc
import json
import os
import pickle
import resource
import selectors
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from samestep._environments.agents.episode_process import CLOSE, Answer, Request, live
from samestep._environments.agents.programs import Nonsense, Program
from samestep._environments.rewards.child import describe_error
from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._environments.rewards.files_read import record_files_read
from samestep._environments.rewards.forks import in_this_process
from samestep._environments.rewards.worker import describe_exit

_WANTED_DESCRIPTORS = 65536  # An episode takes one, and the usual soft limit is 1024.
_SEND_TIMEOUT_S = 5  # A process is only written to while it waits to read.


def serve_episodes(program: Program, timeout_s: float | None, parent: Connection) -> None:
    undertaker = _start_undertaker(parent)
    try:
        with record_files_read() as files_read:
            loaded = in_this_process(program.load)
    except Nonsense as error:
        return parent.send(f"{program.name} {error}")
    except BaseException as error:
        return parent.send(f"{program.name} raised {describe_error(error)}")
    parent.send((loaded, files_read))
    _prepare_to_fork()
    _Forker(program, timeout_s, parent, undertaker).run()
    parent.close()


def _prepare_to_fork() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        wanted = max(soft, min(allowed, _WANTED_DESCRIPTORS))
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if "numpy" in sys.modules:
        import numpy.random  # noqa: F401 (it loads on first use, which would be in each episode)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The user's handler might reap the episodes.
    sys.stderr.flush()
    gc.freeze()  # Or a collection in an episode would copy every page.


def _start_undertaker(parent: Connection) -> int:
    """Gives a pipe that takes the id of each episode's process group as it starts and as it ends.

    Episodes have groups of their own, so that killing one takes its subprocesses too. That puts
    them beyond the worker's guard, so this process kills those that remain when the pipe closes.
    """
    reading, writing = os.pipe()
    if pid := os.fork():
        os.setpgid(pid, pid)
        os.close(reading)
        return writing
    try:
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        parent.close()
        os.close(writing)
        groups: set[int] = set()
        for line in os.fdopen(reading, "rb"):
            (groups.add if int(line) > 0 else groups.discard)(abs(int(line)))
        for group in groups:
            _kill_group(group)
    finally:
        os._exit(0)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


@dataclass
class _Process:
    pid: int
    link: socket.socket
    received: bytearray = field(default_factory=bytearray)
    asked: bool = True  # The parent waits for an answer.
    released: bool = False  # The parent has finished with the episode.


class _Forker:
    def __init__(
        self, program: Program, timeout_s: float | None, parent: Connection, undertaker: int
    ) -> None:
        self._program = program
        self._timeout_s = timeout_s
        self._parent = parent
        self._undertaker = undertaker
        self._selector = selectors.DefaultSelector()
        self._processes: dict[int, _Process] = {}
        self._unborn: dict[int, Request] = {}
        self._fates: dict[int, str] = {}  # Of processes that ended before their episodes.
        self._deadlines: dict[int, float] = {}  # The earliest is first.
        self._full = False  # The system refused a process or a descriptor.
        self._leaving = False

    def run(self) -> None:
        self._selector.register(self._parent, selectors.EVENT_READ)
        while self._processes or not self._leaving:
            now = time.monotonic()  # Before the look, so that no answer is late on our account.
            for key, _ in self._selector.select(self._patience(now)):
                if key.data is None:
                    self._obey(self._parent.recv())
                elif key.data in self._processes:
                    self._listen(key.data)
            self._enforce_deadlines(now)
            if self._unborn and not self._full:
                self._start(next(iter(self._unborn.values())))

    def _patience(self, now: float) -> float | None:
        if self._unborn and not self._full:
            return 0
        return next((deadline - now for deadline in self._deadlines.values()), None)

    def _obey(self, request: Request | None) -> None:
        if request is None:
            self._leaving = True
            for ticket in [*self._unborn, *self._processes]:
                self._release(ticket)
        elif request.method == CLOSE:
            self._release(request.ticket)
        elif request.seed is not None:
            self._unborn[request.ticket] = request
        elif request.ticket in self._processes:
            self._processes[request.ticket].asked = True
            self._send(request)
        else:
            self._fail(request.ticket, self._fates.get(request.ticket, "lost its process"))

    def _start(self, request: Request) -> None:
        try:
            process = self._fork(request)
        except OSError as error:
            if self._processes:  # The episode waits for one of them to end.
                self._full = True
                return
            self._fail(request.ticket, f"could not be given a process: {error}")
        else:
            self._processes[request.ticket] = process
            self._selector.register(process.link, selectors.EVENT_READ, request.ticket)
            self._start_clock(request.ticket)
        del self._unborn[request.ticket]

    def _fork(self, request: Request) -> _Process:
        ours, theirs = socket.socketpair()
        with theirs:
            if pid := os.fork():
                ours.settimeout(_SEND_TIMEOUT_S)
                return _Process(pid, ours)
            try:
                os.setpgid(0, 0)
                os.write(self._undertaker, b"%d\n" % os.getpid())
                ours.close()
                self._close_inherited()
                live(self._program, request, theirs)
            finally:
                os._exit(1)

    def _close_inherited(self) -> None:
        os.close(self._undertaker)
        self._parent.close()
        self._selector.close()
        for process in self._processes.values():
            os.close(process.link.fileno())

    def _send(self, request: Request) -> None:
        self._start_clock(request.ticket)
        try:
            self._processes[request.ticket].link.sendall(pickle.dumps(request))
        except OSError:
            self._bury(request.ticket)

    def _listen(self, ticket: int) -> None:
        process = self._processes[ticket]
        try:
            data = process.link.recv(1 << 16)
            process.received += data
            answer = Answer(*json.loads(process.received)) if data.endswith(b"\n") else None
        except (OSError, ValueError, TypeError):
            data = b""
        if not data:
            self._bury(ticket)
        elif answer and process.asked:
            process.received.clear()
            process.asked = False
            self._deadlines.pop(ticket, None)
            if process.released:
                self._send(Request(ticket, CLOSE))
            else:
                self._parent.send(answer)

    def _release(self, ticket: int) -> None:
        self._unborn.pop(ticket, None)
        if (process := self._processes.get(ticket)) and not process.released:
            process.released = True
            if not process.asked:
                self._send(Request(ticket, CLOSE))
        self._fates.pop(ticket, None)

    def _start_clock(self, ticket: int) -> None:
        if self._timeout_s is not None:
            self._deadlines[ticket] = time.monotonic() + self._timeout_s

    def _enforce_deadlines(self, now: float) -> None:
        while self._deadlines and self._deadlines[ticket := next(iter(self._deadlines))] < now:
            self._bury(ticket, f"{TIMED_OUT} of {self._timeout_s:g} s")

    def _bury(self, ticket: int, fate: str = "") -> None:
        process = self._processes.pop(ticket)
        self._deadlines.pop(ticket, None)
        self._selector.unregister(process.link)
        process.link.close()
        self._full = False
        os.kill(process.pid, signal.SIGKILL)  # It may not lead its group yet.
        _kill_group(process.pid)
        os.write(self._undertaker, b"%d\n" % -process.pid)
        status = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        if not process.released:
            self._fates[ticket] = fate or f"ended its process ({describe_exit(status)})"
            if process.asked:
                self._fail(ticket, self._fates[ticket])

    def _fail(self, ticket: int, fate: str) -> None:
        self._parent.send(Answer(ticket, None, f"{self._program.name} {fate}"))
