"""How a child ended, in words for the user. A negative status is the number of a signal."""

import os
import signal
from typing import IO


def describe_exit(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def describe_loss(status: int) -> str:
    """Completes a sentence that begins with the child's name."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended ({describe_exit(status)})"


def read_tail(log: IO[bytes], lines: int) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 8000, 0))
    return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-lines:])
