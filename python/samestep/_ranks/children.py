"""The ranks that rank 0 starts on its own host."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, replace

from samestep._ranks.seat import Seat

# Not multiprocessing: fork is unsafe beside the engine's threads, and spawn reruns __main__.
_BOOTSTRAP = (
    "import sys; seat, timeout, *sys.path[:] = sys.argv[1:]; "
    "from samestep._run.follower import main; main(seat, float(timeout))"
)


def describe_loss(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


class Children:
    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, first: Seat, timeout_s: float) -> None:
        for rank in range(1, first.size):
            seat = json.dumps(asdict(replace(first, rank=rank)))
            self._processes[rank] = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, seat, str(timeout_s), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                process_group=0,  # The terminal's Ctrl-C is for rank 0, which decides.
            )

    def find_lost(self) -> dict[int, str]:
        """What became of each, by rank."""
        return {
            rank: f"Rank {rank} {describe_loss(status)}"
            for rank, process in self._processes.items()
            if (status := process.poll())
        }

    def stop(self, grace_s: float, silent: Container[int] = ()) -> None:
        """The `silent` ranks will not end by themselves, so they are not waited for."""
        deadline = time.monotonic() + grace_s
        for rank, process in self._processes.items():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0 if rank in silent else max(deadline - time.monotonic(), 0))
        for process in self._processes.values():
            process.kill()
            process.wait()
