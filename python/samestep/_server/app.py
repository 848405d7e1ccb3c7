"""The server's HTTP routes."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from samestep._errors import InputError
from samestep._server.body_reader import BodyReader
from samestep._server.broker import Broker
from samestep._server.choices import ChatChoice, Choice, CompletionChoice, Json
from samestep._server.errors import ApiError, as_api_error
from samestep._server.guards import check_key, check_token_count, check_value_count
from samestep._server.jobs import Job
from samestep._server.prompts import encode_conversation, encode_plain, too_long
from samestep._server.requests import (
    AnyBody,
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    PlainPrompt,
    Sampling,
    read_fields,
    validate,
    without_prompt,
)
from samestep._server.responses import Responder
from samestep._server.server import ServerSettings
from samestep._text import Text
from samestep._text.replies.reader import Reader, reader_for
from samestep._text.replies.thoughts import opens_thought


def make_app(broker: Broker, text: Text, settings: ServerSettings) -> FastAPI:
    routes = _Routes(broker, text, settings)
    guarded = APIRouter(dependencies=[Depends(routes.authorise)])
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.complete)
    guarded.post("/tokenize")(routes.tokenize)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)

    app = FastAPI(openapi_url=None)
    app.include_router(guarded)
    app.get("/health")(routes.health)
    # Starlette logs a traceback for what only the last of these catches.
    for kind in (ApiError, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _report)
    return app


async def _report(_: Request, error: Exception) -> Response:
    failure = as_api_error(error)
    return JSONResponse(failure.body, failure.status)


class _Routes:
    """Parsing and encoding run on other threads, so that a long prompt holds up no stream."""

    def __init__(self, broker: Broker, text: Text, settings: ServerSettings) -> None:
        self._broker = broker
        self._text = text
        self._settings = settings
        self._bodies = BodyReader(settings.max_body_bytes)
        self._started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # The loop itself holds tasks weakly.

    async def authorise(self, http: Request) -> None:
        check_key(http, self._settings.api_key)

    async def health(self) -> Json:
        self._broker.require_ready()
        return {"status": "ok"}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._settings.model_name)]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "samestep",
            "max_model_len": self._broker.max_tokens or None,
        }

    async def tokenize(self, http: Request) -> Response:
        return Response(
            await self._bodies.take(http, self._tokens_of), media_type="application/json"
        )

    async def complete(self, http: Request) -> Response:
        request, prompt = await self._bodies.take(http, partial(self._encode, CompletionRequest))
        choices = [CompletionChoice(request, self._text) for _ in range(request.n)]
        return await self._sample(http, request, prompt, request.max_tokens, choices)

    async def chat(self, http: Request) -> Response:
        request, prompt = await self._bodies.take(http, partial(self._encode, ChatRequest))
        readers = self._readers(request, prompt)
        choices = [ChatChoice(request, self._text, prompt, reader) for reader in readers]
        wanted = request.max_completion_tokens or request.max_tokens
        return await self._sample(http, request, prompt, wanted, choices)

    def _tokens_of(self, body: bytearray) -> bytes:
        fields = self._fields(body)
        kind = PlainPrompt if "prompt" in fields else Conversation
        # A whole chat request will do, as what does not shape its prompt is set aside.
        unused = ChatRequest.model_fields.keys() - Conversation.model_fields.keys()
        request = self._validate(kind, {k: v for k, v in fields.items() if k not in unused})
        prompt, limit = self._prompt_of(request), self._broker.max_tokens
        return to_json({"tokens": prompt, "count": len(prompt), "max_model_len": limit})

    def _encode(self, kind: type[AnyBody], body: bytearray) -> tuple[AnyBody, list[int]]:
        request, limit = self._validate(kind, self._fields(body)), self._broker.max_tokens
        check_token_count(request, self._text, limit)
        prompt = self._prompt_of(request)
        if len(prompt) >= limit:
            raise too_long(limit, f"{len(prompt)} tokens")
        return without_prompt(request), prompt

    def _fields(self, body: bytearray) -> dict[str, Any]:
        self._broker.require_ready()
        check_value_count(body, self._broker.max_tokens)
        return read_fields(body)

    def _validate(self, kind: type[AnyBody], fields: dict[str, Any]) -> AnyBody:
        request = validate(kind, fields)
        self._check_model(request.model)
        return request

    def _prompt_of(self, request: Body) -> list[int]:
        if isinstance(request, Conversation):
            limit, tool_format = self._broker.max_tokens, self._settings.tool_format
            return encode_conversation(request, self._text, limit, tool_format)
        assert isinstance(request, CompletionRequest | PlainPrompt)
        return encode_plain(request.prompt, self._text, self._broker.max_tokens)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._settings.model_name):
            message = f"There is no model {name!r:.200}. This is {self._settings.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def _readers(self, request: ChatRequest, prompt: list[int]) -> list[Reader]:
        may_call = bool(request.tools) and request.tool_choice == "auto"
        form = self._settings.tool_format or self._text.tool_format
        in_thought = opens_thought(self._text.decode(prompt[-16:], keep_special=True))
        options = {"reasoning": self._settings.reasoning, "in_thought": in_thought}
        return [
            reader_for(form, request.tools, may_call=may_call, **options) for _ in range(request.n)
        ]

    async def _sample(
        self,
        http: Request,
        request: Sampling,
        prompt: list[int],
        wanted: int | None,
        choices: Sequence[Choice],
    ) -> Response:
        room = self._broker.max_tokens - len(prompt)
        job = self._broker.submit(request, prompt, min(wanted or room, room), self._text.eos_ids)
        watcher = asyncio.create_task(self._end_with_exchange(http, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return await Responder(request, prompt, choices, self._settings.model_name).respond(job)

    async def _end_with_exchange(self, http: Request, job: Job) -> None:
        """ASGI reports a disconnect when the client goes, and also once it has been answered."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._broker.end(job, "The client has gone.")
