"""Reads bodies and prepares them off the event loop, with only a few large ones in memory."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from samestep._errors import InputError
from samestep._server.errors import ApiError, as_api_error

_BODY_TIMEOUT_S = 60

_Prepared = TypeVar("_Prepared")


class _SizeBucket:
    """Limits how many bodies above a size are in memory. Smaller ones never wait behind them."""

    def __init__(self, above_bytes: int, in_memory: int) -> None:
        self.above_bytes = above_bytes
        self.memory = asyncio.Semaphore(in_memory)
        self.thread = asyncio.Semaphore(1)  # Parsing and encoding take many times a body's size.


class BodyReader:
    def __init__(self, max_body_bytes: int) -> None:
        self._limit = max_body_bytes
        self._buckets = _SizeBucket(64 << 10, in_memory=16), _SizeBucket(2 << 20, in_memory=2)
        self._threads_for_small = asyncio.Semaphore(4)

    async def take(self, http: Request, prepare: Callable[[bytearray], _Prepared]) -> _Prepared:
        """Reads the body and returns `prepare(body)`, which should not keep much of it alive."""
        body = bytearray()
        async with AsyncExitStack() as held:
            held.callback(body.clear)  # An error's traceback would keep it.
            bucket = await self._read(http, body, held)
            async with bucket.thread if bucket else self._threads_for_small:
                prepared = await run_in_threadpool(_attempt, prepare, body)
        if isinstance(prepared, ApiError):
            raise prepared
        return prepared

    async def _read(
        self, http: Request, body: bytearray, held: AsyncExitStack
    ) -> _SizeBucket | None:
        """While a body waits for its turn it is not read, so the rest stays with the client."""
        declared = int(http.headers.get("content-length", 0))
        self._check_size(declared)
        bucket, now = None, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S) as timeout:
                async for chunk in http.stream():
                    body += chunk
                    self._check_size(len(body))  # A chunked body declares no length.
                    if (needed := self._bucket_for(len(body), declared)) and needed is not bucket:
                        left_s = (timeout.when() or 0) - now()
                        timeout.reschedule(None)  # That wait is not the client's fault.
                        await held.enter_async_context((bucket := needed).memory)
                        timeout.reschedule(now() + left_s)
        except (TimeoutError, ClientDisconnect) as error:
            raise ApiError(408, f"The body did not arrive within {_BODY_TIMEOUT_S} s.") from error
        return bucket

    def _bucket_for(self, arrived: int, declared: int) -> _SizeBucket | None:
        if arrived <= self._buckets[0].above_bytes:
            return None
        return self._buckets[max(arrived, declared) > self._buckets[1].above_bytes]

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            message = f"The body is larger than {self._limit} bytes."
            raise ApiError(413, message, code="request_too_large")


def _attempt(prepare: Callable[[bytearray], _Prepared], body: bytearray) -> _Prepared | ApiError:
    """Returns an error without its traceback and causes, which keep the parsed body alive."""
    try:
        return prepare(body)
    except (ApiError, InputError) as error:
        refusal = as_api_error(error).with_traceback(None)
    refusal.__cause__ = refusal.__context__ = None
    return refusal
