"""Reward functions that run in this process, as they use something that cannot leave it."""

import asyncio
import copy
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from samestep._environments.rewards.calls import (
    Call,
    Signature,
    answer,
    answer_async,
    read_signature,
)
from samestep._environments.rewards.failure_log import TIMED_OUT
from samestep._environments.rewards.loaders import Loader
from samestep._environments.rewards.worker import CallFailed
from samestep._environments.threads import awaited_here, in_thread, shared_loop
from samestep._errors import InputError
from samestep._processes import Cancelled


class LocalFunctions:
    """Plain functions are called one at a time, since they need not be thread-safe. Only one
    that has outlasted its deadline may still be running."""

    def __init__(self, loaders: Mapping[int, Loader], timeout_s: float | None) -> None:
        self._functions = {number: loader.load() for number, loader in loaders.items()}
        self.signatures = {number: _signature_of(loader) for number, loader in loaders.items()}
        self._timeout_s = timeout_s
        self._one_at_a_time = threading.Lock()
        self._cancelled: Future[Any] = Future()

    def start(self, call: Call) -> Future[Any]:
        """Its result is that of `answer`."""
        call = copy.deepcopy(call)  # As a worker gets one, which its function may change.
        function, signature = self._functions[call.function], self.signatures[call.function]
        if not signature.is_async:
            return in_thread(lambda: answer(call, function, signature, awaited_here))
        coroutine = answer_async(call, function, signature)
        return asyncio.run_coroutine_threadsafe(coroutine, shared_loop())

    def call(self, call: Call) -> Any:
        """As `Worker.call`, for a plain function."""
        with self._one_at_a_time:
            if self._cancelled.done():
                raise Cancelled
            future = self.start(call)
            done, _ = wait([future, self._cancelled], self._timeout_s, FIRST_COMPLETED)
        if future not in done:
            raise Cancelled if done else CallFailed(f"{TIMED_OUT} of {self._timeout_s:g} s")
        if isinstance(result := future.result(), str):
            raise CallFailed(result)
        return result

    def cancel(self) -> None:
        """Interrupts the present call, and any later one."""
        self._cancelled.set_result(None)


def _signature_of(loader: Loader) -> Signature:
    try:
        return read_signature(loader.name, loader.load())
    except ValueError as error:
        raise InputError(f"The reward {loader.name} cannot be loaded: {error}") from None
