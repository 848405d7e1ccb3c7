"""Runs users' code in this process, when it holds something that cannot be sent to another.

A thread cannot be killed, so one that outlasts its deadline is left behind, and keeps no one from
exiting.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

_making_loop = threading.Lock()


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. asyncio's own makes a few for each core, and they hold up exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_thread(partial(function, *args, **kwargs))


def widen_executor(loop: asyncio.AbstractEventLoop) -> None:
    """Lets asyncio.to_thread make any number of calls at once."""
    loop.set_default_executor(_DaemonThreads())


def shared_loop() -> asyncio.AbstractEventLoop:
    """It is never closed, since a client's connections belong to it from one run to the next."""
    with _making_loop:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    widen_executor(loop)

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # From a task of the user's.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def awaited_here(result: Any) -> Any:
    """For any thread but the shared loop's."""

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    if not inspect.isawaitable(result):
        return result
    return asyncio.run_coroutine_threadsafe(wait(result), shared_loop()).result()


def in_thread(work: Callable[[], Any]) -> Future[Any]:
    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future
