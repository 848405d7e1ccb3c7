"""Tells the user that their code has failed as soon as it does, without flooding the console."""

import threading
from collections import Counter
from collections.abc import Callable

Notify = Callable[[str], None]

TIMED_OUT = "outlasted its deadline"
_REMEDIES = {
    TIMED_OUT: " If it needs longer, raise timeout_s.",
    "bound to a different event loop": (
        " A client or a semaphore belongs to the loop that first used it, such as a cell's await. "
        "Run the cell that makes it again."
    ),
}


class FailureLog:
    """Reports the 1st, 10th, 100th and so on of each kind of failure. It is thread-safe."""

    def __init__(self, notify: Notify | None) -> None:
        self._notify = notify
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, failure: str, consequence: str) -> None:
        kind = _kind_of(failure)
        with self._lock:
            self._counts[kind] += 1
            count = self._counts[kind]
        if self._notify and str(count).rstrip("0") == "1":
            tally = f" ({count} such failures)" if count > 1 else ""
            remedy = "".join(text for sign, text in _REMEDIES.items() if sign in failure)
            self._notify(f"{failure}{tally}. {consequence}{remedy}")


def _kind_of(failure: str) -> str:
    """Who failed and how, without the exception's message or the value, which vary by sample."""
    return failure.partition(": ")[0].partition(" returned ")[0]
