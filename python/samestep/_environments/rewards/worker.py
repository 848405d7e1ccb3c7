"""A worker process as its parent sees it: calls with a deadline, and replacement after a loss."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from samestep._environments.rewards.failure_log import TIMED_OUT

# Not multiprocessing: fork is unsafe beside the engine's threads, and spawn reruns __main__.
_BOOTSTRAP = (
    "import sys; descriptor, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from samestep._environments.rewards.child import main; main(int(descriptor))"
)
# The guard leads the worker's process group, and kills it when its input closes, which happens
# however we die. A thread in the worker could not run while C code hangs with the GIL, and
# PR_SET_PDEATHSIG would miss the processes that a reward starts.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
_LOAD_TIMEOUT_S = 600  # A reward's module may load a model.
_EXIT_GRACE_S = 1  # For the user's files to be flushed.


class CallFailed(Exception):
    """A call gave no result. The message says why."""


class Closing(BaseException):
    """The owner is shutting down. Like KeyboardInterrupt, it is nobody's failure."""


def describe_exit(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


class Worker:
    """Belongs to one thread. Others interrupt it by making `closing` readable.

    The process runs `serve`, which is pickled, on its end of the pipe. Its first message says what
    it has loaded. A message that is a string is the reason for a failure.
    """

    def __init__(
        self, serve: Callable[[Connection], None], timeout_s: float | None, closing: Connection
    ) -> None:
        self._serve = serve
        self._timeout_s = timeout_s
        self._closing = closing
        self._running = False

    def start(self) -> Any:
        self.pipe, theirs = Pipe()
        # A process group of its own also keeps the terminal's Ctrl-C away.
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self._running = True
        try:
            return self._exchange(self._serve, _LOAD_TIMEOUT_S)
        except CallFailed as failure:
            self.stop()
            raise CallFailed(f"could not be loaded: {failure}") from None

    def call(self, request: Any) -> Any:
        if not self._running:
            self.start()
        return self._exchange(request, self._timeout_s)

    def stop(self, grace_s: float = _EXIT_GRACE_S) -> None:
        if not self._running:
            return
        self._running = False
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # In case it left the group.
        self._process.wait()
        with self._guard:  # Closes its input and reaps it.
            pass

    def _exchange(self, request: Any, timeout_s: float | None) -> Any:
        try:
            self.pipe.send(request)
            ready = wait([self.pipe, self._closing], timeout_s)
            if self._closing in ready:
                raise Closing
            if not ready:
                self.stop(grace_s=0)
                raise CallFailed(f"{TIMED_OUT} of {timeout_s:g} s")
            reply = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            cause = describe_exit(self._process.returncode)
            raise CallFailed(f"ended its worker process ({cause})") from None
        if isinstance(reply, str):
            raise CallFailed(reply)
        return reply
