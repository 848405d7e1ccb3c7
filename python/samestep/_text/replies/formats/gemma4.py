"""Gemma 4's format is JSON with bare keys, and with a token in place of quotation marks."""

import re
from functools import partial
from typing import Any

from samestep._text.replies.formats.form import (
    Format,
    ToolCall,
    dump,
    end_before_tag,
    from_json_arguments,
)
from samestep._text.replies.schemas import ToolSchemas

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_STRING = rf'{re.escape(_QUOTE)}((?:[^<]++|<(?!\|"\|>))*+){re.escape(_QUOTE)}'
_CALL = re.compile(rf"\s*+call:([\w.-]++)(\{{(?:[^<]++|{_STRING})*+)")
_WORD = re.compile(rf"{_STRING}|([^\s:,{{}}\[\]<][^:,{{}}\[\]<]*+)(:)?")


def _as_json(word: re.Match[str]) -> str:
    text, bare, colon = word.groups()
    if bare is None:
        return dump(text)
    if colon:
        return f"{dump(bare.strip())}:"
    return "null" if bare.strip() == "None" else bare  # As the first templates print it.


def _parse(block: str, _: ToolSchemas) -> list[ToolCall]:
    if not (call := _CALL.fullmatch(block)):
        raise ValueError("not one whole call")
    return [from_json_arguments(call[1], _WORD.sub(_as_json, call[2]))]


def _spelt(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else dump(value)


def _write(calls: list[ToolCall]) -> str:
    return "".join(f"{_OPENER}call:{name}{_spelt(values)}{_CLOSER}" for name, values in calls)


GEMMA4 = Format(
    _OPENER,
    _CLOSER,
    partial(end_before_tag, _CALL, tag=_CLOSER),
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
    ending="<|tool_response>",
)
