"""A small process that stops its parent's children once the parent has died, however it died.

It reads their process groups from a pipe, and stops those that remain when the pipe closes. A
thread in the child could not do this while C code hangs holding the GIL, and PR_SET_PDEATHSIG would
miss the child's own children. This file is run as a script, so it imports nothing of Samestep.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress


def stop_group(
    group: int, grace_s: float = 0, folder: str | None = None, reap: Callable[[], object] = int
) -> None:
    """Sends SIGTERM if there is a grace period, and then SIGKILL. Removes the group's folder."""
    with suppress(ProcessLookupError, PermissionError):
        deadline = time.monotonic() + grace_s
        if grace_s:
            os.killpg(group, signal.SIGTERM)
        while time.monotonic() < deadline:
            reap()  # A leader that has exited counts as a member until it is reaped.
            os.killpg(group, 0)
            time.sleep(0.02)
        os.killpg(group, signal.SIGKILL)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def register(pipe: int, grace_s: float = 0, folder: str | None = None) -> None:
    """Called by the child, whose copy of the pipe keeps the guard waiting until it has done so."""
    _write(pipe, os.getpgrp(), grace_s, folder)
    os.close(pipe)


def _write(pipe: int, *message: object) -> None:
    with suppress(BrokenPipeError):  # Someone has killed the guard.
        os.write(pipe, json.dumps(message).encode() + b"\n")


class Guard:
    """The parent's side. One guard, started on first use, serves all of a process's children."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def open_pipe(self) -> int:
        """Returns a descriptor for a new child to `register` with. The parent closes its copy."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-P", "-S", __file__]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
            assert self._process.stdin
            return os.dup(self._process.stdin.fileno())

    def release(self, group: int) -> None:
        """Forgets a group that has been stopped, because the system may reuse its id."""
        with self._lock:
            if self._process and self._process.stdin:
                _write(self._process.stdin.fileno(), group)

    def reset_in_fork(self) -> None:
        """A fork that kept the pipe open would hide its parent's death from the guard."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._process, self._lock = None, threading.Lock()


GUARD = Guard()
os.register_at_fork(after_in_child=GUARD.reset_in_fork)


def main() -> None:
    # A job scheduler signals every process, and the parent may still be saving a checkpoint.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    groups: dict[int, tuple[float, str | None]] = {}
    for group, *how_to_stop in map(json.loads, sys.stdin):
        if how_to_stop:
            groups[group] = tuple(how_to_stop)
        else:
            groups.pop(group, None)
    for group in sorted(groups, key=lambda group: groups[group][0]):  # The shortest grace first.
        stop_group(group, *groups[group])


if __name__ == "__main__":
    main()
