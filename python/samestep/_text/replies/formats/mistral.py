"""Mistral's format has no closing tag. Its opener is followed by a JSON list of calls, or in later
models by one name and its arguments."""

import re

from samestep._text.replies.formats.form import (
    JSON_STRING,
    SAMPLE_OBJECT,
    Format,
    ToolCall,
    dump,
    from_object,
    load,
)
from samestep._text.replies.schemas import ToolSchemas

_OPENER = "[TOOL_CALLS]"
_START = re.compile(r"\s*+(?:([\w.-]++)(?:\[CALL_ID\]\w*+)?\[ARGS\]\s*+(?=\{)|(?=\[))")
_PIECE = re.compile(
    rf'(?!{re.escape(_OPENER)})(?:[\[\]{{}}]|[^\[\]{{}}"\\]++|{JSON_STRING})', re.DOTALL
)
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


def _end(text: str, start: int) -> int:
    """Where the first bracket closes."""
    piece, depth = _START.match(text, start), 0
    while piece and (piece := _PIECE.match(text, piece.end())):
        depth += _DEPTH.get(piece[0], 0)
        if depth == 0:
            return piece.end()
    return start


def _parse(block: str, _: ToolSchemas) -> list[ToolCall]:
    if not (start := _START.match(block)):
        raise ValueError("not a call")
    value = load(block[start.end() :])
    if start[1]:
        return [ToolCall(start[1], value)]
    if not value:
        raise ValueError("no calls")
    return [from_object(call) for call in value]


def _write(calls: list[ToolCall]) -> str:
    return _OPENER + dump([call._asdict() for call in calls])


MISTRAL = Format(_OPENER, "", _end, _parse, _write, f"{_OPENER}[{SAMPLE_OBJECT}]")
