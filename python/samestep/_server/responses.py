"""Sends a request's samples as one response, or as a stream of server-sent events."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from samestep._server.choices import Choice, Json
from samestep._server.errors import ApiError
from samestep._server.jobs import Job, Update
from samestep._server.requests import ChatRequest, Sampling

_PIECE_BYTES = 1 << 16
# It holds no token: OpenAI's client counts the logprobs of a choice's first chunk twice.
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


class Responder:
    def __init__(
        self, request: Sampling, prompt: list[int], choices: Sequence[Choice], model_name: str
    ) -> None:
        self._request = request
        self._prompt = prompt
        self._choices = choices
        self._envelope = _envelope(request) | {"created": int(time.time()), "model": model_name}
        self._once = {"prompt_token_ids": prompt} if request.return_token_ids else {}
        self._sampled = 0

    async def respond(self, job: Job) -> Response:
        if self._request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._events(job), 200, headers, "text/event-stream")
        body = await run_in_threadpool(self._whole, await job.whole_samples())
        if len(body) <= _PIECE_BYTES:
            return Response(body, media_type="application/json")
        # Sent in one piece, it would move from the bounded queue into an unbounded socket buffer.
        headers = {"Content-Length": str(len(body))}
        return StreamingResponse(_in_pieces(body), 200, headers, "application/json")

    def _whole(self, samples: list[Update]) -> bytes:
        return self._wrap([self._describe(sample) for sample in samples], usage=self._usage())

    async def _events(self, job: Job) -> AsyncIterator[bytes]:
        if isinstance(self._request, ChatRequest):
            for index in range(self._request.n):
                yield _event(self._wrap([{"index": index, **_OPENING}]))
        try:
            async for update in job.tokens():
                yield _event(self._wrap([self._describe(update)]))
            if self._request.stream_options.include_usage:
                yield _event(self._wrap([], usage=self._usage()))
        except ApiError as error:  # The status line has been sent already.
            yield _event(to_json(error.body))
        yield _event(b"[DONE]")

    def _describe(self, update: Update) -> Json:
        self._sampled += len(update.token_ids)
        return self._choices[update.index].describe(update)

    def _wrap(self, choices: list[Json], usage: Json | None = None) -> bytes:
        once, self._once = self._once, {}
        return to_json({**self._envelope, "choices": choices, "usage": usage, **once})

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._sampled,
            "total_tokens": len(self._prompt) + self._sampled,
        }


def _envelope(request: Sampling) -> Json:
    if not isinstance(request, ChatRequest):
        return {"id": f"cmpl-{secrets.token_hex(16)}", "object": "text_completion"}
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return {"id": f"chatcmpl-{secrets.token_hex(16)}", "object": kind}


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
