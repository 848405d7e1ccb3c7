"""Buffers what the engine has sampled for one request until its client reads it."""

import asyncio
from array import array
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from samestep._server.errors import ApiError

if TYPE_CHECKING:
    from samestep import _engine

_TOKENS_A_TURN = 64  # A stream that is catching up yields to the event loop after this many.


@dataclass(frozen=True, slots=True)
class Update:
    """A whole sample or, in a stream, its next token."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None


class _Sample:
    """In arrays, so that a slow reader costs 8 bytes for each token."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.token_ids, self.logprobs = array("i"), array("f")
        self.finish_reason: Literal["stop", "length"] | None = None
        self._read = 0

    @property
    def unread(self) -> int:
        return len(self.token_ids) - self._read

    def read(self, count: int) -> Update:
        part = slice(self._read, self._read + count)
        self._read += count
        ids, logprobs = self.token_ids[part].tolist(), self.logprobs[part].tolist()
        return Update(self.index, ids, logprobs, None if self.unread else self.finish_reason)


class Job:
    def __init__(self, request_id: int, samples: int) -> None:
        self.id = request_id
        self.size = samples
        self._samples = [_Sample(index) for index in range(samples)]
        self._unfinished = samples
        self._with_unread: deque[_Sample] = deque()
        self._failure: ApiError | None = None
        self._changed = asyncio.Event()

    def add(self, update: "_engine.Update") -> None:
        if update.error:
            self.fail(ApiError(500, f"Sampling failed: {update.error}"))
            return
        sample = self._samples[update.index]
        if not sample.unread:
            self._with_unread.append(sample)
        sample.token_ids.extend(update.token_ids)
        sample.logprobs.extend(update.logprobs)
        sample.finish_reason = update.finish_reason
        self._unfinished -= sample.finish_reason is not None
        self._changed.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = self._failure or failure
        self._changed.set()

    async def whole_samples(self) -> list[Update]:
        while self._unfinished:
            await self._next_change()
        return [sample.read(sample.unread) for sample in self._samples]

    async def tokens(self) -> AsyncIterator[Update]:
        """Yields one token of each sample in turn."""
        while self._unfinished or self._with_unread:
            if not self._with_unread:
                await self._next_change()
            for _ in range(min(len(self._with_unread), _TOKENS_A_TURN)):
                sample = self._with_unread.popleft()
                update = sample.read(1)
                if sample.unread:
                    self._with_unread.append(sample)
                yield update
            await asyncio.sleep(0)

    async def _next_change(self) -> None:
        if self._failure:
            raise self._failure
        self._changed.clear()
        await self._changed.wait()
