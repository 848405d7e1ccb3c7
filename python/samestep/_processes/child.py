"""A function that runs in a new interpreter, with the parent's sys.path.

The multiprocessing module's own start methods do not suit: fork is unsafe beside the engine's
threads, and spawn runs the user's __main__ again.
"""

import json
import os
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

from samestep._processes.guard import GUARD, register, stop_group

Channel = Connection

_BOOTSTRAP = (
    "import sys; job, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from samestep._processes.child import main; main(job)"
)
_EXIT_S = 1  # For a child that has closed its channel to finish exiting, with its own status.
_FOUNDER = ["/bin/sh", "-c", "read line"]  # Keeps a new process group alive until a child is in it.


class ChildExited(Exception):
    """The child ended without answering."""

    def __init__(self, status: int) -> None:
        self.status = status


class Cancelled(BaseException):
    """The child's owner is shutting down. Like KeyboardInterrupt, it is nobody's failure."""


class Cancellation:
    """Lets one thread interrupt the calls that other threads are waiting on."""

    def __init__(self) -> None:
        self.reader, self._writer = Pipe(duplex=False)

    def cancel(self) -> None:
        self._writer.send(None)

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


class Child:
    def __init__(
        self,
        entry: str,
        *arguments: Any,
        has_channel: bool = False,
        env: Mapping[str, str] | None = None,
        log: IO[bytes] | None = None,
        dies_with_parent: bool = True,
        leads_group: bool = True,
        grace_s: float = 0,
        folder: str | None = None,
    ) -> None:
        """Starts `entry`, written as "module:function". The arguments must suit JSON, and anyone
        can read them in `ps`. With `has_channel`, the function gets a `Channel` before them.

        Its output goes to `log`, or else to standard error. When it is stopped, it has `grace_s`
        between SIGTERM and SIGKILL, and then `folder` is removed. Users' code should not run in a
        child that leads its group, because a leader may not call os.setsid().
        """
        self._has_channel, self._how_to_stop = has_channel, (grace_s, folder)
        self._stopping, self._is_stopped = threading.Lock(), False
        descriptors, group = {}, 0
        with ExitStack() as stack:
            if not leads_group:
                founder = subprocess.Popen(_FOUNDER, stdin=subprocess.PIPE, process_group=0)
                group = stack.enter_context(founder).pid
                stack.callback(founder.kill)
            if dies_with_parent:
                descriptors["guard"] = GUARD.open_pipe()
                stack.callback(os.close, descriptors["guard"])
            if has_channel:
                self.channel, theirs = Pipe()
                descriptors["channel"] = stack.enter_context(theirs).fileno()
            job = json.dumps([entry, arguments, descriptors, self._how_to_stop])
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, job, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=log or 2,
                stderr=log,
                env=env,
                pass_fds=[*descriptors.values()],
                process_group=group,
            )
        self.pid, self._group = self._process.pid, group or self._process.pid

    def poll(self) -> int | None:
        """Its exit status, or None while it runs."""
        return self._process.poll()

    def kill(self) -> None:
        """Unlike `stop`, it leaves the channel open, so other threads may be using that."""
        self._process.kill()

    def call(
        self, request: Any, timeout_s: float | None = None, cancellation: Cancellation | None = None
    ) -> Any:
        """Sends a message and returns the reply. A child that misses the deadline is stopped, and
        TimeoutError is raised."""
        with suppress(OSError):  # If the child has gone, `receive` says how.
            self.channel.send(request)
        if (timeout_s is not None or cancellation) and not self.channel.closed:
            cancelled = [cancellation.reader] if cancellation else []
            ready = wait([self.channel, *cancelled], timeout_s)
            if any(each in ready for each in cancelled):
                raise Cancelled
            if not ready:
                self.stop()
                raise TimeoutError
        return self.receive()

    def receive(self) -> Any:
        try:
            return self.channel.recv()
        except (EOFError, OSError):
            raise ChildExited(self.stop(_EXIT_S)) from None

    def stop(self, wait_s: float = 0) -> int:
        """Stops its whole process group, and returns its exit status. Given `wait_s`, the child
        first has that long to exit by itself, which closing its channel tells it to do."""
        with self._stopping:
            if not self._is_stopped:
                if wait_s > 0:
                    self._close_channel()
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(wait_s)
                stop_group(self._group, *self._how_to_stop, reap=self.poll)
                self._process.kill()  # It may have moved to another group.
                self._process.wait()
                self._close_channel()
                GUARD.release(self._group)
                self._is_stopped = True
        return self._process.returncode

    def _close_channel(self) -> None:
        if self._has_channel:
            self.channel.close()


def main(job: str) -> None:
    """Runs in the child."""
    entry, arguments, descriptors, how_to_stop = json.loads(job)
    if "guard" in descriptors:
        register(descriptors["guard"], *how_to_stop)
    if "channel" not in descriptors:
        pkgutil.resolve_name(entry)(*arguments)
        return
    # If this process's own children held the channel open, they would hide its death.
    parent = Connection(descriptors["channel"])
    os.set_inheritable(parent.fileno(), False)
    os.register_at_fork(after_in_child=parent.close)
    with suppress(EOFError, ConnectionError):  # The parent has closed its end.
        pkgutil.resolve_name(entry)(parent, *arguments)
