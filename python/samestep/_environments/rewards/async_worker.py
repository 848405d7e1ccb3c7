"""The one process in which async reward functions run many calls at once."""

import functools
import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from samestep._environments.rewards.calls import Call
from samestep._environments.rewards.child import serve_concurrently
from samestep._environments.rewards.loaders import Loader
from samestep._environments.rewards.worker import CallFailed, Worker

_EXIT_S = 1  # For the user's files to be flushed.
_Pending = dict[int, Future[Any]]


class AsyncWorker:
    """One thread writes and one reads, so that a full channel cannot deadlock."""

    def __init__(self, loaders: Mapping[int, Loader]) -> None:
        self._outbox: SimpleQueue[tuple[Call, Future[Any]] | None] = SimpleQueue()
        self._numbers = itertools.count()
        self._is_lost = threading.Event()
        self.worker = Worker(functools.partial(serve_concurrently, loaders), None, self._write)

    def start(self, call: Call) -> Future[Any]:
        """Its result is that of `answer_async`."""
        self._outbox.put((call, future := Future[Any]()))
        return future

    def kill(self) -> None:
        """The calls under way fail, and the next one starts a new process."""
        self._is_lost.set()
        self.worker.kill()

    def close(self) -> None:
        self.worker.cancel()
        self._outbox.put(None)
        self._is_lost.wait(_EXIT_S)
        self.kill()
        self.worker.join()

    def _write(self, worker: Worker) -> None:
        pending = self._start_reader()
        while request := self._outbox.get():
            call, future = request
            try:
                if self._is_lost.is_set() and not future.done():
                    self._reader.join(_EXIT_S)
                    worker.stop()
                    worker.start()
                    pending = self._start_reader()
                pending[number := next(self._numbers)] = future
                worker.channel.send((number, call))
            except (CallFailed, OSError) as failure:
                _settle(future, str(failure))
        with suppress(OSError):
            worker.channel.send(None)
        self._reader.join(_EXIT_S)

    def _start_reader(self) -> _Pending:
        pending: _Pending = {}
        channel = self.worker.channel
        is_lost = self._is_lost = threading.Event()

        def read() -> None:
            with suppress(EOFError, OSError):
                while True:
                    number, answer = channel.recv()
                    _settle(pending.pop(number), answer)
            is_lost.set()
            for future in [*pending.values()]:
                _settle(future, "ended its worker process, or another call did")

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        return pending


def _settle(future: Future[Any], answer: Any) -> None:
    with suppress(InvalidStateError):  # It has been cancelled.
        future.set_result(answer)
