"""GLM's format: a name, then tags around each argument's key and its value."""

import re
from functools import partial

from samestep._text.replies.formats.form import Format, ToolCall, end_before_tag
from samestep._text.replies.formats.unquoted import spelt, typed
from samestep._text.replies.schemas import ToolSchemas, parameter_types

_ARGUMENT = re.compile(
    r"<arg_key>([^<]*+)</arg_key>\s*+<arg_value>((?:[^<]++|<(?!/?arg_value>))*+)</arg_value>\s*+"
)
_CALL = re.compile(rf"\s*+([A-Za-z_][\w.-]*+)\s*+(?:{_ARGUMENT.pattern})*+")


def _parse(block: str, tools: ToolSchemas) -> list[ToolCall]:
    if not (call := _CALL.fullmatch(block)):
        raise ValueError("not one whole call")
    name, texts = call[1], {key.strip(): text for key, text in _ARGUMENT.findall(block)}
    values = {key: typed(text, parameter_types(tools, name, key)) for key, text in texts.items()}
    return [ToolCall(name, values)]


def _write(calls: list[ToolCall]) -> str:
    text = ""
    for name, arguments in calls:
        text += f"<tool_call>{name}"
        for key, value in arguments.items():
            text += f"<arg_key>{key}</arg_key><arg_value>{spelt(value)}</arg_value>"
        text += "</tool_call>"
    return text


GLM47 = Format(
    "<tool_call>",
    "</tool_call>",
    partial(end_before_tag, _CALL),
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
)
