"""Carries requests to the engine's thread and its updates back.

Only `max_tokens` and `require_ready` may be used off the event loop.
"""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from samestep._server.errors import ApiError, refuse
from samestep._server.jobs import Job
from samestep._server.requests import Sampling

if TYPE_CHECKING:
    from samestep._engine import Service

_POLL_S = 0.1
_STOPPING = "The server is stopping."


class Broker:
    def __init__(self, service: "Service", max_queue: int) -> None:
        self._service = service
        self._max_queue = max_queue
        self._jobs: dict[int, Job] = {}
        self._held = 0  # Samples not yet sent. The engine does not count finished ones.
        self._stopped = False

    @property
    def max_tokens(self) -> int:
        """The most tokens in a prompt and its reply together, or 0 until the model has loaded."""
        return self._service.max_tokens

    def require_ready(self) -> None:
        if self._stopped or not self.max_tokens:
            raise ApiError(503, _STOPPING if self._stopped else "The model is still loading.")

    def submit(
        self, request: Sampling, prompt: list[int], max_new_tokens: int, eos_ids: list[int]
    ) -> Job:
        self.require_ready()
        if request.n > self._max_queue:  # A 429 would have the client try for ever.
            raise refuse("n", f"the queue holds only {self._max_queue} samples.")
        if request.ignore_eos and request.stop_token_ids:
            raise refuse("stop_token_ids", "with ignore_eos, no id ends a reply.")
        full = f"The queue, of {self._max_queue} samples, is full. Try again later."
        if self._held + request.n > self._max_queue:
            raise ApiError(429, full, code="rate_limit_exceeded")
        request_id = self._service.submit(
            prompt,
            request.n,
            max_new_tokens,
            request.temperature,
            request.top_p,
            max(request.top_k, 0),
            request.seed,
            request.stop_token_ids + eos_ids,
            request.stop,
            request.ignore_eos,
            request.stream,
        )
        if request_id is None:
            raise ApiError(429, full, code="rate_limit_exceeded")
        self._held += request.n
        self._jobs[request_id] = Job(request_id, request.n)
        return self._jobs[request_id]

    def end(self, job: Job, reason: str) -> None:
        """Frees whatever the engine still holds of it, and wakes whoever waits for it."""
        if self._jobs.pop(job.id, None):
            self._service.cancel(job.id)
            self._held -= job.size
            job.fail(ApiError(503, reason))

    async def relay(self, until: Callable[[], bool]) -> None:
        try:
            while not until():
                for update in await asyncio.to_thread(self._service.updates, _POLL_S):
                    if job := self._jobs.get(update.request):
                        job.add(update)
        finally:
            self._stopped = True
            for job in list(self._jobs.values()):
                self.end(job, _STOPPING)
