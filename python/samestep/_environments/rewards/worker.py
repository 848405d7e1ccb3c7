"""A process that runs users' code, as its parent sees it. One that is lost is started again."""

from collections.abc import Callable
from typing import Any

from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._processes import Cancellation, Channel, Child, ChildExited, describe_exit

_LOAD_TIMEOUT_S = 600  # A reward's module may load a model.
_EXIT_S = 1  # For the user's files to be flushed.


class CallFailed(Exception):
    """A call gave no result. The message says why."""


class Worker:
    """Belongs to one thread, which others can interrupt through `cancellation`.

    The process runs `serve`, which is pickled, on its end of the channel. Its first message says
    what it has loaded. A message that is a string is the reason for a failure.
    """

    def __init__(
        self, serve: Callable[[Channel], None], timeout_s: float | None, cancellation: Cancellation
    ) -> None:
        self._serve = serve
        self._timeout_s = timeout_s
        self._cancellation = cancellation
        self._running = False

    def start(self) -> Any:
        entry = "samestep._environments.rewards.child:main"
        self._child = Child(entry, has_channel=True, leads_group=False)
        self.channel, self._running = self._child.channel, True
        try:
            return self._exchange(self._serve, _LOAD_TIMEOUT_S)
        except CallFailed as failure:
            self.stop()
            raise CallFailed(f"could not be loaded: {failure}") from None

    def call(self, request: Any) -> Any:
        if not self._running:
            self.start()
        return self._exchange(request, self._timeout_s)

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._child.stop(_EXIT_S)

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
