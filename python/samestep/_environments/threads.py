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
from functools import cache
from typing import Any

_MOST_THREADS = 1024


def widen_executor(loop: asyncio.AbstractEventLoop) -> None:
    """By default asyncio.to_thread makes only a few calls at once for each core."""
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))


@cache
def shared_loop() -> asyncio.AbstractEventLoop:
    """It is never closed, since a client's connections belong to it from one run to the next."""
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
    """`work` must not raise."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(work()), daemon=True).start()
    return future
