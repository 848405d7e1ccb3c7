"""What must hold of the Python parsers on any bytes. Each function raises if it does not."""

import json
import math
from pathlib import Path

from samestep._data.sources import Source
from samestep._errors import InputError
from samestep._logs.gates import judge_one
from samestep._text.replies.calls import TOOL_FORMATS
from samestep._text.replies.reader import ReplyReader, parse_reply

_METRICS = {
    "r": {"0": -1.0, "1": 0.0, "2": 2.5, "10": 1e308},
    "inf": {"1": math.inf, "2": -math.inf},
    "nan": {"1": 1.0, "2": math.nan},
    "none": {},
}
_PARAMETERS = {
    "n": {"type": "integer"},
    "x": {"anyOf": [{"type": ["number", "null"]}, {"enum": [True]}]},
    "o": {"$ref": "#/$defs/O"},
}
_SCHEMA = {"properties": _PARAMETERS, "$defs": {"O": {"type": ["object", "array"]}}}
_TOOLS = [{"function": {"name": "f", "parameters": _SCHEMA}}]


def gates(data: bytes) -> None:
    """A gate is refused, or gets a verdict that can be printed."""
    try:
        # As Python decodes a command line.
        verdict = judge_one(data.decode(errors="surrogateescape"), _METRICS)
    except InputError as error:
        str(error).encode()
    else:
        assert verdict.detail.encode()


def tool_calls(data: bytes) -> None:
    """A reply is never refused, streams as it reads whole, and gives calls that JSON can carry."""
    flags, piece_size = data[:2].ljust(2, b"1")
    form, text = TOOL_FORMATS[flags % len(TOOL_FORMATS)], data[2:].decode(errors="replace")
    options = {"reasoning": bool(flags & 4), "in_thought": bool(flags & 8)}
    whole = parse_reply(text, form, _TOOLS, **options)
    json.dumps(whole, allow_nan=False, ensure_ascii=False).encode()
    assert all(call.name for call in whole.calls)
    assert whole.calls or options["reasoning"] or whole.content == text

    reader, size = ReplyReader(form, _TOOLS, **options), piece_size % 32 + 1
    parts = [reader.read(text[at : at + size], last=False) for at in range(0, len(text), size)]
    parts.append(reader.read("", last=True))
    assert "".join(part.content for part in parts) == whole.content
    assert "".join(part.reasoning or "" for part in parts) == (whole.reasoning or "")
    assert parts[-1][2:] == whole[2:]


def rows(data: bytes) -> None:
    """A data file, which is written to the working folder, gives its rows or is refused by name."""
    suffix = {b"c": ".csv", b"j": ".json", b"l": ".jsonl"}.get(data[:1], ".txt")
    path = Path(f"rows{suffix}")
    path.write_bytes(data[1:])
    try:
        source = Source({"data_path": path.name}, Path, seed=0, stream=0)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert all(source.example(row).answer is not None for row in range(len(source)))
