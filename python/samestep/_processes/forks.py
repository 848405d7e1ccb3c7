"""Forks: those that Samestep makes, and those that users' code makes."""

import contextlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from samestep._processes.guard import GUARD, register, stop_group

Result = TypeVar("Result")


class Fork:
    """Runs a function in a copy of this process, which must have only one thread. The function
    gets the other end of `link`."""

    def __init__(self, run: Callable[[socket.socket], NoReturn]) -> None:
        self.link, theirs = socket.socketpair()
        with theirs:
            guard = GUARD.open_pipe()
            try:
                self.pid = os.fork()
                if self.pid == 0:
                    self._run(run, theirs, guard)
            finally:
                os.close(guard)

    def stop(self) -> int:
        """Kills its whole process group, and returns its exit status."""
        self.link.close()
        os.kill(self.pid, signal.SIGKILL)  # It may not lead its group yet.
        stop_group(self.pid)
        status = os.waitpid(self.pid, 0)[1]
        GUARD.release(self.pid)
        return os.waitstatus_to_exitcode(status)

    def _run(
        self, run: Callable[[socket.socket], NoReturn], link: socket.socket, guard: int
    ) -> None:
        try:
            os.setpgid(0, 0)
            register(guard)
            self.link.close()
            os.register_at_fork(after_in_child=lambda: _close_now(link))
            run(link)
        finally:
            os._exit(1)


def _close_now(link: socket.socket) -> None:
    """A further fork that held the link would hide its parent's death. `close` would leave it open
    for as long as a file from `makefile` exists."""
    if (descriptor := link.detach()) >= 0:
        os.close(descriptor)


def in_this_process(work: Callable[[], Result]) -> Result:
    with ending_forks():
        return work()


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """Around users' code. If that forks and the fork returns, the fork exits, as in a script.

    Otherwise it would send a second reply, and every later call would get the wrong one.
    """
    caller, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == caller:
            raise
        status = _exit_status(error)
    if os.getpid() == caller:
        return
    with contextlib.suppress(Exception):
        sys.stderr.flush()
    os._exit(status)  # Unwinding would close the event loop that it shares with its parent.


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    with contextlib.suppress(Exception):
        traceback.print_exception(error)
    return 1
