"""A process that runs users' code, as its parent sees it. One that is lost is started again."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._errors import InputError
from samestep._processes import Cancellation, Cancelled, Channel, Child, ChildExited, describe_exit

_LOAD_TIMEOUT_S = 600  # A reward's module may load a model.
_EXIT_S = 1  # For the user's files to be flushed.


class CallFailed(Exception):
    """A call gave no result. The message says why."""


class Worker:
    """A process, and a thread that starts it, calls `work` with this object, and then stops it.

    The process runs `serve`, which is pickled, on its end of the channel. Its first message holds
    what it has loaded and the files that it read. A message that is a string tells of a failure.
    """

    def __init__(
        self,
        serve: Callable[[Channel], None],
        timeout_s: float | None,
        work: Callable[["Worker"], None],
    ) -> None:
        self._serve, self._timeout_s = serve, timeout_s
        self._cancellation, self._running = Cancellation(), False
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def wait_until_loaded(self, subject: str) -> None:
        """`subject` begins the error's message."""
        if failure := self._started.exception():
            raise InputError(f"{subject} {failure}") from failure

    def cancel(self) -> None:
        """Interrupts the thread's present call, and any later one."""
        self._cancellation.cancel()

    def join(self) -> None:
        self._thread.join()
        self._cancellation.close()

    def start(self) -> None:
        entry = "samestep._environments.rewards.child:main"
        self._child = Child(entry, has_channel=True, leads_group=False)
        self.channel, self._running = self._child.channel, True
        try:
            self.loaded, self.files_read = self._exchange(self._serve, _LOAD_TIMEOUT_S)
        except CallFailed as failure:
            self.stop()
            raise CallFailed(f"could not be loaded: {failure}") from None

    def call(self, request: Any) -> Any:
        if not self._running:
            self.start()
        return self._exchange(request, self._timeout_s)

    def kill(self) -> None:
        """From any thread. Whoever uses the channel then finds it closed."""
        if self._running:
            self._child.kill()

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._child.stop(_EXIT_S)

    def _run(self, work: Callable[["Worker"], None]) -> None:
        try:
            self.start()
            self._started.set_result(None)
            work(self)
        except Cancelled:
            pass
        except Exception as error:  # Only starting can fail. `work` turns failures into results.
            self._started.set_exception(error)
        finally:
            self.stop()

    def _exchange(self, request: Any, timeout_s: float | None) -> Any:
        try:
            reply = self._child.call(request, timeout_s, self._cancellation)
        except TimeoutError:
            self.stop()
            raise CallFailed(f"{TIMED_OUT} of {timeout_s:g} s") from None
        except ChildExited as exited:
            self.stop()
            raise CallFailed(f"ended its worker process ({describe_exit(exited.status)})") from None
        if isinstance(reply, str):
            raise CallFailed(reply)
        return reply
