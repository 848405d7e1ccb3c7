"""JSON between two tags: Hermes's format, and Nemotron Nano v2's."""

import re
from functools import partial

from samestep._text.replies.formats.form import (
    JSON_STRING,
    SAMPLE_OBJECT,
    Format,
    ToolCall,
    dump,
    end_before_tag,
    from_object,
    load,
)
from samestep._text.replies.schemas import ToolSchemas

# Matches the longest run of JSON, so that a tag inside one of its strings is not taken as a tag.
_JSON = re.compile(rf'\s*+[{{\[](?:[^"<\\]++|{JSON_STRING})*+', re.DOTALL)
_end_of_json = partial(end_before_tag, _JSON)


def _hermes(block: str, _: ToolSchemas) -> list[ToolCall]:
    return [from_object(load(block))]


def _nemotron_json(block: str, _: ToolSchemas) -> list[ToolCall]:
    # NVIDIA's own parser supplies missing brackets, so models were never pressed to write them.
    listed = block.strip().removeprefix("[").removesuffix("]")
    calls = [from_object(call) for call in load(f"[{listed}]")]
    if not calls:
        raise ValueError("no calls")
    return calls


def _write_hermes(calls: list[ToolCall]) -> str:
    return "\n".join(f"<tool_call>\n{dump(call._asdict())}\n</tool_call>" for call in calls)


def _write_nemotron_json(calls: list[ToolCall]) -> str:
    return f"<TOOLCALL>{dump([call._asdict() for call in calls])}</TOOLCALL>"


HERMES = Format(
    "<tool_call>",
    "</tool_call>",
    _end_of_json,
    _hermes,
    _write_hermes,
    f"<tool_call>\n{SAMPLE_OBJECT}\n</tool_call>",
)
NEMOTRON_JSON = Format(
    "<TOOLCALL>",
    "</TOOLCALL>",
    _end_of_json,
    _nemotron_json,
    _write_nemotron_json,
    f"<TOOLCALL>[{SAMPLE_OBJECT}]</TOOLCALL>",
)
