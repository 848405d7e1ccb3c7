"""Cheap checks that refuse a request before any costly work is done for it."""

import hmac

from fastapi import Request

from samestep._server.errors import ApiError
from samestep._server.prompts import too_long
from samestep._server.requests import Body, CompletionRequest, Conversation
from samestep._text import Text

_ALWAYS_PARSED_VALUES, _MOST_VALUES_A_TOKEN = 1 << 18, 8
_PIECE_CHARACTERS = 1 << 16
_MOST_TOKENS_A_CUT = 64  # The most tokens that cutting a text inside a word can add.


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
    if not matches or scheme.lower() != "bearer":
        message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, message, code="invalid_api_key")


def check_value_count(body: bytearray, limit: int) -> None:
    """Millions of JSON values would take gigabytes, and hold the GIL for seconds.

    Brackets and commas inside strings count too, but a text with so many is too long anyway.
    """
    allowed = max(_ALWAYS_PARSED_VALUES, _MOST_VALUES_A_TOKEN * limit)
    if len(body) <= allowed:
        return
    # Each earlier turn may carry lists as long as the context.
    carried = limit * (body.count(b'_token_ids"') + body.count(b'_log_probs"'))
    containers, items = body.count(b"[") + body.count(b"{"), body.count(b",")
    if containers > allowed or items > allowed + carried:
        raise too_long(limit, f"{max(containers, items)} items")


def check_token_count(request: Body, text: Text, limit: int) -> None:
    """Tokenises long text in pieces, since encoding it at once takes 200 bytes a character."""
    shown = _text_shown(request)
    if len(shown) <= _PIECE_CHARACTERS:
        return
    tokens = 0
    for start in range(0, len(shown), _PIECE_CHARACTERS):
        [ids] = text.encode_prompts([shown[start : start + _PIECE_CHARACTERS]])
        tokens += len(ids) - _MOST_TOKENS_A_CUT
        if tokens > 2 * limit:  # One that is nearer is left for the exact count.
            raise too_long(limit, f"over {tokens} tokens")


def _text_shown(request: Body) -> str:
    if isinstance(request, CompletionRequest) and isinstance(request.prompt, str):
        return request.prompt
    if not isinstance(request, Conversation):
        return ""
    # Templates may drop the assistant's thoughts, and ids stand in for the turns before them.
    shown: list[str] = []
    for message in request.messages:
        if message.role != "assistant":
            shown.append(message.content)
        elif message.prompt_token_ids or request.required_prefix_token_ids:
            shown.clear()
    return "".join(shown)
