"""OLMo 3's format: a call in Python's syntax on each line. Nothing in it is run."""

import ast
import re
import warnings
from functools import partial
from typing import Any

from samestep._text.replies.formats.form import (
    JSON_STRING,
    Format,
    ToolCall,
    dump,
    end_before_tag,
    load,
)
from samestep._text.replies.schemas import ToolSchemas

_NAME = r"\s*+([\w.-]++)"
_CALL = re.compile(rf"{_NAME}(\(.*\))\s*")
_PYTHON_STRING = JSON_STRING.replace('"', "'")
# The longest run of calls, so that a tag inside one of their strings is not taken as a tag.
_CALLS = re.compile(rf"""{_NAME}\((?:[^"'<\\]++|{JSON_STRING}|{_PYTHON_STRING})*+""", re.DOTALL)


class _JsonWords(ast.NodeTransformer):
    """The template writes values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(load(node.id))


def _parse(block: str, _: ToolSchemas) -> list[ToolCall]:
    return [_call(line) for line in re.split(r"\n\s*", block.strip())]


def _call(line: str) -> ToolCall:
    if not (found := _CALL.fullmatch(line)):
        raise ValueError("not one call")
    try:
        return ToolCall(found[1], load(dump(_arguments(found[2]))))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not literal arguments") from error


def _arguments(bracketed: str) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
        call = ast.parse(f"f{bracketed}", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise ValueError("not one call with named arguments")
    named = {k.arg: ast.literal_eval(_JsonWords().visit(k.value)) for k in call.keywords if k.arg}
    if len(named) != len(call.keywords):
        raise ValueError("an argument has no name of its own")
    return named


def _write(calls: list[ToolCall]) -> str:
    lines = (
        f"{name}({', '.join(f'{key}={dump(value)}' for key, value in arguments.items())})"
        for name, arguments in calls
    )
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


OLMO3 = Format(
    "<function_calls>",
    "</function_calls>",
    partial(end_before_tag, _CALLS),
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
)
