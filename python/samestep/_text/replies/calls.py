"""The forms in which models write tool calls. Each parser raises ValueError for a broken call."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from samestep._text.replies.schemas import ToolSchemas, parameter_names, parameter_types

# Matches the longest run of JSON, so that a tag inside one of its strings is not taken as a tag.
_JSON = re.compile(r'\s*+[{\[](?:[^"<\\]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)

# Qwen3-Coder's values are not quoted, so a tag in one is told by what surrounds it.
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
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As templates print them.
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Format(NamedTuple):
    opener: str
    closer: str
    end: Callable[[str, int], int]  # Finds a call's end. A closing tag before that is text.
    parse: Callable[[str, ToolSchemas], list[ToolCall]]
    write: Callable[[list[ToolCall]], str]
    sample: str  # Shown to a model whose template does not describe tool calls.


def _end_of_json(text: str, start: int) -> int:
    found = _JSON.match(text, start)
    end = found.end() if found else start
    return end if text[end : end + 2] in ("</", "") else start


def _end_of_function(text: str, start: int) -> int:
    end = _FUNCTION_START.match(text, start) and _FUNCTION_END.search(text, start)
    return end.end() if end else start


def _hermes(block: str, _: ToolSchemas) -> list[ToolCall]:
    return [_from_object(_load(block))]


def _nemotron_json(block: str, _: ToolSchemas) -> list[ToolCall]:
    # NVIDIA's own parser supplies missing brackets, so models were never pressed to write them.
    listed = block.strip().removeprefix("[").removesuffix("]")
    calls = [_from_object(call) for call in _load(f"[{listed}]")]
    if not calls:
        raise ValueError("no calls")
    return calls


def _qwen3_coder(block: str, tools: ToolSchemas) -> list[ToolCall]:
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
        arguments[key] = _typed(value, parameter_types(tools, name, key))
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


def _typed(text: str, types: set[str]) -> Any:
    """The value that the text spells, if the schema allows its type; otherwise the text."""
    try:
        value = _load(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str) or not _JSON_TYPES[type(value)] & types:
        return text
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "number" not in types else value


def _from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("no name")
    # Under any other key the arguments would be lost, and the call would pass for a good one.
    arguments = call.get("arguments", {} if len(call) == 1 else None)
    if isinstance(arguments, str):
        arguments = _load(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    return ToolCall(call["name"], arguments)


def _load(text: str) -> Any:
    """Only what can be written out again: no deep nesting, lone surrogates or infinities."""
    value = from_json(text.encode())
    json.dumps(value, allow_nan=False)
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_hermes(calls: list[ToolCall]) -> str:
    return "\n".join(f"<tool_call>\n{_dump(call._asdict())}\n</tool_call>" for call in calls)


def _write_nemotron_json(calls: list[ToolCall]) -> str:
    return f"<TOOLCALL>{_dump([call._asdict() for call in calls])}</TOOLCALL>"


def _write_qwen3_coder(calls: list[ToolCall]) -> str:
    lines = []
    for name, arguments in calls:
        lines += ["<tool_call>", f"<function={name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else _dump(value)
            lines += [f"<parameter={key}>", text, "</parameter>"]
        lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


_TAGS = "<tool_call>", "</tool_call>"
_SAMPLE = '{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}'
FORMATS = {
    "hermes": Format(
        *_TAGS, _end_of_json, _hermes, _write_hermes, f"<tool_call>\n{_SAMPLE}\n</tool_call>"
    ),
    "qwen3_coder": Format(
        *_TAGS,
        _end_of_function,
        _qwen3_coder,
        _write_qwen3_coder,
        _write_qwen3_coder([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
    ),
    "nemotron_json": Format(
        "<TOOLCALL>",
        "</TOOLCALL>",
        _end_of_json,
        _nemotron_json,
        _write_nemotron_json,
        f"<TOOLCALL>[{_SAMPLE}]</TOOLCALL>",
    ),
}
TOOL_FORMATS = tuple(FORMATS)


def format_taught_by(template: str) -> str:
    """The format that a chat template writes calls in. Hermes suits one that has none."""
    if "<function=" in template and "<parameter=" in template:
        return "qwen3_coder"
    return "nemotron_json" if "<TOOLCALL>" in template else "hermes"


def take_calls(text: str, form: Format, tools: ToolSchemas) -> tuple[str, list[ToolCall], bool]:
    """The text without its calls, the calls, and whether a broken one stayed in the text.

    The last call needs no closer, which a stop string may have taken. An opener that another
    follows is a broken call, and does not take the next call with it.
    """
    kept, calls, malformed = [], [], False
    tags = re.compile(rf"{re.escape(form.opener)}|{re.escape(form.closer)}|\Z")
    kept_from = at = 0
    while (opener := text.find(form.opener, at)) >= 0:
        start = opener + len(form.opener)
        tag = tags.search(text, form.end(text, start))
        assert tag
        end, at = tag.span()
        if tag[0] == form.opener:
            malformed, at = True, end
            continue
        try:
            calls += form.parse(text[start:end], tools)
        except ValueError:
            malformed = True
        else:
            kept.append(text[kept_from:opener])
            kept_from = at
    return "".join([*kept, text[kept_from:]]), calls, malformed
