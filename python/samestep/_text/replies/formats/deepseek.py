"""DeepSeek's format. V3 and R1 put the arguments in a code block, and V3.1 leaves that out."""

import re
from functools import partial

from samestep._text.replies.formats.form import (
    JSON_STRING,
    Format,
    ToolCall,
    dump,
    end_before_tag,
    from_json_arguments,
)
from samestep._text.replies.schemas import ToolSchemas

_OPENER, _CLOSER, _BEGIN, _END, _SEPARATOR = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_CALL = re.compile(
    rf"\s*+{_BEGIN}(?:function{_SEPARATOR}([\w.-]++)\s*+```json|([\w.-]++){_SEPARATOR})"
    rf'((?:[^"<`\\]++|{JSON_STRING})*+)(?:```)?\s*+{_END}\s*+',
    re.DOTALL,
)
_CALLS = re.compile(rf"(?:{_CALL.pattern})++", re.DOTALL)


def _parse(block: str, _: ToolSchemas) -> list[ToolCall]:
    if not _CALLS.fullmatch(block):
        raise ValueError("not whole calls")
    return [from_json_arguments(old or new, text) for old, new, text in _CALL.findall(block)]


def _write(calls: list[ToolCall]) -> str:
    written = (
        f"{_BEGIN}function{_SEPARATOR}{name}\n```json\n{dump(arguments)}\n```{_END}"
        for name, arguments in calls
    )
    return _OPENER + "\n".join(written) + _CLOSER


DEEPSEEK_V3 = Format(
    _OPENER,
    _CLOSER,
    partial(end_before_tag, _CALLS, tag=_CLOSER),
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
)
