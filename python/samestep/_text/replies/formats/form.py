"""What the formats share."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from samestep._text.replies.schemas import ToolSchemas

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
SAMPLE_OBJECT = '{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}'


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Format(NamedTuple):
    opener: str
    closer: str  # It may be empty.
    end: Callable[[str, int], int]  # Finds a call's end. A closing tag before that is text.
    parse: Callable[[str, ToolSchemas], list[ToolCall]]  # Raises ValueError if broken.
    write: Callable[[list[ToolCall]], str]
    sample: str  # Shown to a model whose template does not describe tool calls.
    ending: str = ""  # The stop token after a reply's calls, if it is one of the tags.


class Reply(NamedTuple):
    content: str
    reasoning: str | None  # None if there was no thought, or an empty one.
    calls: list[ToolCall]
    malformed: bool  # A tool call could not be read. Its text is left in the content.


def end_before_tag(calls: re.Pattern[str], text: str, start: int, tag: str = "</") -> int:
    """Where `calls` stops matching, if a closing tag or nothing follows. Otherwise `start`."""
    found = calls.match(text, start)
    end = found.end() if found else start
    return end if text[end : end + len(tag)] in (tag, "") else start


def from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("no name")
    # Under any other key the arguments would be lost, and the call would pass for a good one.
    arguments = call.get("arguments", {} if len(call) == 1 else None)
    if isinstance(arguments, str):
        arguments = load(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    return ToolCall(call["name"], arguments)


def from_json_arguments(name: str, text: str) -> ToolCall:
    if not isinstance(arguments := load(text), dict):
        raise ValueError("no arguments")
    return ToolCall(name, arguments)


def load(text: str) -> Any:
    """Only what can be written out again: no deep nesting, lone surrogates or infinities."""
    value = from_json(text.encode())
    json.dumps(value, allow_nan=False)
    return value


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
