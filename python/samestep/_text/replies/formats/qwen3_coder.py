"""Qwen3-Coder's format, with a tag for the function and one for each parameter."""

import re

from samestep._text.replies.formats.form import Format, ToolCall
from samestep._text.replies.formats.unquoted import spelt, typed
from samestep._text.replies.schemas import ToolSchemas, parameter_names, parameter_types

# Values are not quoted, so a tag in one is told by what surrounds it.
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_FUNCTION_START = re.compile(rf"{_FUNCTION.pattern}\s*<")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_UNTIL_NEXT_TAG = r"(?:(?!</?tool_call>|</function>).)*?"
_FUNCTION_END = re.compile(
    # The call's end, unless a value closes after it. Or a broken call's, before the next one.
    rf"</function>\s*+(?:\Z|(?=</tool_call>(?!{_UNTIL_NEXT_TAG}</parameter>)))"
    rf"|(?=</tool_call>{_UNTIL_NEXT_TAG}<tool_call>\s*+<function=)|\Z",
    re.DOTALL,
)


def _end_of_function(text: str, start: int) -> int:
    end = _FUNCTION_START.match(text, start) and _FUNCTION_END.search(text, start)
    return end.end() if end else start


def _parse(block: str, tools: ToolSchemas) -> list[ToolCall]:
    function, block = _FUNCTION.match(block), block.rstrip()
    if not function or not function[1].strip() or not block.endswith("</function>"):
        raise ValueError("not one whole function")
    name, body = function[1].strip(), block[function.end() :].removesuffix("</function>")
    tags = _parameter_tags(body, parameter_names(tools, name))
    starts = [*(tag.start() for tag in tags), len(body)]
    if body[: starts[0]].strip() or re.search(r"</function>\s*<function=", body):
        raise ValueError("not one whole function")
    arguments = {}
    for tag, end in zip(tags, starts[1:], strict=True):
        key, value = tag[1].strip(), body[tag.end() : end]
        if value.rstrip().endswith("</parameter>"):
            value = value.rstrip().removesuffix("</parameter>")
        value = value.removeprefix("\n").removesuffix("\n")
        arguments[key] = typed(value, parameter_types(tools, name, key))
    return [ToolCall(name, arguments)]


def _parameter_tags(body: str, declared: set[str]) -> list[re.Match[str]]:
    """Those that begin a parameter. The model sometimes leaves the one before it unclosed."""
    tags: list[re.Match[str]] = []
    seen, at = set(), 0
    for tag in _PARAMETER.finditer(body):
        key, before, at = tag[1].strip(), body[at : tag.start()], tag.end()
        is_likely = key not in seen and (key in declared or before.endswith("\n"))
        if not tags or before.rstrip().endswith("</parameter>") or is_likely:
            tags.append(tag)
            seen.add(key)
    return tags


def _write(calls: list[ToolCall]) -> str:
    lines = []
    for name, arguments in calls:
        lines += ["<tool_call>", f"<function={name}>"]
        for key, value in arguments.items():
            lines += [f"<parameter={key}>", spelt(value), "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


QWEN3_CODER = Format(
    "<tool_call>",
    "</tool_call>",
    _end_of_function,
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
)
