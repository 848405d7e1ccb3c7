"""A script that outlives Samestep just long enough to end everything that Gym started.

Usage: guard.py FOLDER COMMAND... It runs the command until that ends or its own stdin closes, as
it does however Samestep dies. Then it ends the command's process group and removes the folder.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_S = 3


def end_group(leader: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline:
            leader.poll()  # Until it is reaped, it counts as a member.
            os.killpg(leader.pid, 0)
            time.sleep(0.05)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def main(folder: str, *command: str) -> None:
    # A scheduler signals every process of a job, and Samestep may still be saving.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, this is not inherited.
    try:
        gym = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
        while gym.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
        end_group(gym)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
