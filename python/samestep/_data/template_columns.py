"""The columns that go to the chat template beside the messages: `tools`, which holds the schemas
of functions that the model is shown, and `chat_template_kwargs`."""

import json
import re
from typing import Any

from samestep._core.values import dig
from samestep._data.rows import Row, cell, is_blank, refuse_depth
from samestep._errors import InputError
from samestep._text.chats import Variables
from samestep._text.template import NOT_VARIABLES

_JSON_OF_OBJECTS = re.compile(r"\s*(\[\s*)?\{")


def read_tools(row: Row) -> list[dict[str, Any]] | None:
    """None if there are none. A column of that name may also be a reward's, and hold anything."""
    schemas = [_parsed("tools", tool) for tool in _listed(row)]
    if not any(map(_is_schema, schemas)):
        return None
    if not all(map(_is_schema, schemas)):
        raise InputError('write each of the tools as {"name": "...", "parameters": {...}}.')
    return [_without_nulls(schema) for schema in schemas]


def has_other_tools(row: Row) -> bool:
    """Whether the column holds something, but no schemas."""
    return bool(_listed(row)) and read_tools(row) is None


def read_variables(row: Row) -> Variables | None:
    column = "chat_template_kwargs"
    if is_blank(given := _parsed(column, cell(row, column))):
        return None
    if not isinstance(given, dict):
        raise InputError(f'write {column} as an object, such as {{"enable_thinking": false}}.')
    variables: Variables = _without_nulls(given)
    if reserved := NOT_VARIABLES & variables.keys():
        raise InputError(f"{column}.{min(reserved)} is not a template's variable. Remove it.")
    return variables


def _listed(row: Row) -> list[Any]:
    tools = _parsed("tools", cell(row, "tools"))
    return tools if isinstance(tools, list) else [] if is_blank(tools) or tools == "[]" else [tools]


def _parsed(column: str, value: Any) -> Any:
    """Tables, and many datasets on the hub, hold JSON as text."""
    if not (isinstance(value, str) and _JSON_OF_OBJECTS.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the column {column!r} is not valid JSON: {error}. Mend it, or rename the column."
        ) from None
    refuse_depth({column: parsed})
    return parsed


def _is_schema(tool: Any) -> bool:
    return isinstance(dig(dig(tool, "function") or tool, "name"), str)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row every other row's fields, as nulls."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    meant = (key for key in value if value[key] is not None or key in ("default", "const"))
    return {key: _without_nulls(value[key]) for key in meant}
