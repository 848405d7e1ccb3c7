"""Tells the user that their code has failed as soon as it does, without flooding the console."""

import threading
from collections import Counter
from collections.abc import Callable

Notify = Callable[[str], None]

TIMED_OUT = "outlasted its deadline"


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
            remedy = " If it needs longer, raise timeout_s." if TIMED_OUT in failure else ""
            self._notify(f"{failure}{tally}. {consequence}{remedy}")


def _kind_of(failure: str) -> str:
    """Who failed and how, without the exception's message or the value, which vary by sample."""
    return failure.partition(": ")[0].partition(" returned ")[0]
