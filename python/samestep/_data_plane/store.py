"""What the engine calls. It cuts values into pieces that any backend takes, and never hangs."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from samestep._errors import InputError, RunError

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

T = TypeVar("T")
PIECE_BYTES = 2**20
_COUNT_BYTES = 4  # A value's first piece begins with the number of its pieces.
_POLL_S = 0.05
_LEAVE_S = 10


class Backend:
    """Holds pieces. `put`, `get`, `remove` and `leave` may hang until `abort`."""

    name = "The data plane's store"
    batch = 32  # The most pieces in one call.

    def start(self, wait_for: Callable[..., Any]) -> dict[str, Any]:
        """Returns the settings that other ranks need. A call that may hang uses `wait_for`."""
        return {}

    def put(self, pieces: dict[str, bytes]) -> None:
        raise NotImplementedError

    def get(self, keys: list[str]) -> list[bytes | None]:
        raise NotImplementedError

    def remove(self, keys: list[str]) -> None:
        raise NotImplementedError

    def find_fault(self) -> str | None:
        """Describes a failure that shows without making a call, such as a dead process."""
        return None

    def leave(self) -> None:
        """Tidies a store that outlives the run."""

    def abort(self) -> None:
        """Makes a call that waits on another thread fail."""

    def close(self, log_folder: Path | None) -> None:
        """Called even if `start` failed."""


class Store:
    def __init__(self, backend: Backend, settings: dict[str, Any], ranks: "Ranks | None") -> None:
        self.settings = settings
        self.log_folder: Path | None = None  # Set once the run has a log folder.
        self._backend, self._ranks = backend, ranks
        self._prefix: str = settings["prefix"]
        self._timeout_s: float = 0.7 * settings["timeout_s"]  # The same as for a silent rank.
        self._counts: dict[str, int] = {}  # The pieces of each value that this rank has put.
        self._fault: str | None = None
        self._caller: threading.Thread | None = None

    def __enter__(self) -> Self:
        try:
            self.settings = self.settings | self._backend.start(self._wait_for)
        except BaseException as error:
            self._close()
            if type(error) is RunError:  # No work has begun.
                raise InputError(str(error)) from None
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._ranks, self._timeout_s = None, min(self._timeout_s, _LEAVE_S)
        try:
            if not (self._caller and self._caller.is_alive()):
                with suppress(RunError):
                    self._wait_for(self._backend.leave)
        finally:
            self._close()

    def put(self, keys: list[str], values: list[bytes]) -> None:
        pieces = itertools.chain.from_iterable(map(self._split, keys, values))
        for batch in _batches(pieces, self._backend.batch):
            self._wait_for(self._backend.put, dict(batch))

    def get(self, keys: list[str]) -> list[bytes | None]:
        firsts = list(self._fetch(self._name(key, 0) for key in keys))
        counts = [int.from_bytes(first[:_COUNT_BYTES]) if first else 1 for first in firsts]
        pairs = zip(keys, counts, strict=True)
        rest = self._fetch(self._name(key, n) for key, count in pairs for n in range(1, count))
        return [
            _join([first, *itertools.islice(rest, count - 1)])
            for first, count in zip(firsts, counts, strict=True)
        ]

    def remove(self, keys: list[str]) -> None:
        names = [self._name(key, n) for key in keys for n in range(self._counts.pop(key, 0))]
        for batch in _batches(names, self._backend.batch):
            self._wait_for(self._backend.remove, batch)

    def check(self) -> None:
        """Raises for a new failure. A known one must not interrupt the save that follows it."""
        if not self._fault:
            self._refuse_if_failed()

    def _refuse_if_failed(self) -> None:
        self._fault = self._fault or self._backend.find_fault()
        if self._fault:
            raise RunError(self._fault)

    def _name(self, key: str, piece: int) -> str:
        return f"{self._prefix}{key}/{piece}"

    def _split(self, key: str, value: bytes) -> Iterator[tuple[str, bytes]]:
        starts = range(0, len(value), PIECE_BYTES)
        self._counts[key] = len(starts)
        for piece, start in enumerate(starts):
            head = b"" if piece else len(starts).to_bytes(_COUNT_BYTES)
            yield self._name(key, piece), head + value[start : start + PIECE_BYTES]

    def _fetch(self, names: Iterable[str]) -> Iterator[bytes | None]:
        for batch in _batches(names, self._backend.batch):
            yield from self._wait_for(self._backend.get, batch)

    def _wait_for(self, call: Callable[..., T], *arguments: Any) -> T:
        """Another thread makes the call, so that this one can give up."""
        results: list[T] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                results.append(call(*arguments))
            except Exception as error:
                errors.append(error)

        self._refuse_if_failed()
        self._caller = threading.Thread(target=work, daemon=True)
        self._caller.start()
        # Counting polls leaves out any time for which this process was suspended.
        for _ in range(int(self._timeout_s / _POLL_S) + 1):
            self._caller.join(_POLL_S)
            if results:
                return results[0]
            if errors:
                self._refuse_if_failed()  # It may know the cause.
                raise errors.pop()
            if self._ranks:
                self._ranks.check()
            self._refuse_if_failed()
        silence = f"gave no answer for {self._timeout_s:.0f} s (see cluster.timeout_s)."
        self._fault = f"{self._backend.name} {silence}"
        raise RunError(self._fault)

    def _close(self) -> None:
        self._backend.abort()
        if self._caller:  # Coming back from torch while Python exits would abort the process.
            self._caller.join(1)
        self._backend.close(self.log_folder)


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch


def _join(pieces: list[bytes | None]) -> bytes | None:
    found = [piece for piece in pieces if piece]
    if len(found) < len(pieces):
        return None
    return b"".join([found[0][_COUNT_BYTES:], *found[1:]])
