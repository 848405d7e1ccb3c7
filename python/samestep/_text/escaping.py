"""Escapes control tokens in untrusted text, so that data cannot forge a turn of the chat.

Before the template runs, a token's first character is replaced by an escape, which `Encoder` turns
back. The template sees the rest of the text unchanged, so it trims and quotes it as usual.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np

from samestep._errors import InputError
from samestep._text.chats import NONCE, Chat, Message, Prefill, TrustedText
from samestep._text.tokens import AddedTokens
from samestep._text.tool_messages import calls_of, function_of

ESCAPE = re.compile(rf"{NONCE}([01]\d{{6}})")  # With the character's code point.
_REPLY_FIELDS = {"content", "reasoning_content", "reasoning", "thinking"}


def unescaped(text: str) -> str:
    return ESCAPE.sub(lambda escape: chr(int(escape[1])), text)


class Escaper:
    def __init__(self, tokens: AddedTokens) -> None:
        control = {*tokens.control.values()}
        self._control = re.compile(_any_of(control))
        self._not_tags = re.compile(_any_of(control - tokens.tags))

    def chat(self, chat: Chat) -> Chat:
        return Chat(
            [self.message(message) for message in chat.messages],
            _escape(chat.tools, self._control),
            _escape(chat.variables, self._control),
            chat.opens_reply,
        )

    def message(self, message: Any) -> Message:
        """A copy without its empty fields, as transformers gives it to templates."""
        message = message.model_dump() if hasattr(message, "model_dump") else message
        if not isinstance(message, Mapping):
            raise InputError('write each message as {"role": "user", "content": "..."}.')
        with_tags = _REPLY_FIELDS if message.get("role") == "assistant" else ()
        safe = {
            key: _escape(value, self._not_tags if key in with_tags else self._control)
            for key, value in message.items()
            if value is not None
        }
        for call in calls_of(safe):
            self._escape_inside_json(function_of(call))
        return safe

    def _escape_inside_json(self, function: dict[str, Any]) -> None:
        """Arguments may be JSON text, in which \\u003c becomes < if it is ever parsed."""
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            arguments = json.loads(function["arguments"])
            if (safe := _escape(arguments, self._control)) != arguments:
                function["arguments"] = json.dumps(safe, ensure_ascii=False)


def _escape(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        text = _escape_text(value, tokens)
        return Prefill(text) if isinstance(value, Prefill) else text
    if isinstance(value, list | tuple):
        return [_escape(item, tokens) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {_escape(key, tokens): _escape(item, tokens) for key, item in value.items()}
    if isinstance(value, np.generic):
        return _escape(value.item(), tokens)
    # Anything else, such as a date from a Parquet file, reaches the template as it prints.
    return _escape(value.model_dump() if hasattr(value, "model_dump") else str(value), tokens)


def _escape_text(text: str, tokens: re.Pattern[str]) -> str:
    own = text.own if isinstance(text, TrustedText) else ()
    pieces, kept_from, at = [], 0, 0
    while token := tokens.search(text, at):
        start = token.start()
        at = start + 1  # Tokens may overlap.
        if not any(start in span and token.end() - 1 in span for span in own):
            pieces += [text[kept_from:start], f"{NONCE}{ord(text[start]):07}"]
            kept_from = at
    return "".join([*pieces, text[kept_from:]])


def _any_of(words: Collection[str]) -> str:
    """A pattern in the shape of a trie. A flat one would try thousands of tokens at every "<"."""
    if not words:
        return "(?!)"
    shared = commonprefix([*words])  # noqa: RUF071 (these are no paths)
    rests = sorted(word[len(shared) :] for word in words)
    if not rests[0]:
        return re.escape(shared)
    branches = (_any_of([*group]) for _, group in groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"
