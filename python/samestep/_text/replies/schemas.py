"""Reads a parameter's types from a tool's JSON Schema, which may be any JSON at all."""

from typing import Any

from samestep._core.values import dig

ToolSchemas = list[dict[str, Any]] | None

_NAMED_BY_VALUE = {bool: "boolean", int: "integer", float: "number", type(None): "null"}


def parameter_names(tools: ToolSchemas, tool_name: str) -> set[str]:
    properties = dig(_parameters(tools, tool_name), "properties")
    return {*properties} if isinstance(properties, dict) else set()


def parameter_types(tools: ToolSchemas, tool_name: str, parameter: str) -> set[str]:
    """JSON Schema's names for them. Empty if the tool, the parameter or its type is not given."""
    root = _parameters(tools, tool_name)
    return _types(dig(root, "properties", parameter), root)


def _parameters(tools: ToolSchemas, tool_name: str) -> Any:
    for tool in tools or []:
        function = dig(tool, "function") or tool
        if dig(function, "name") == tool_name:
            return dig(function, "parameters")
    return None


def _types(schema: Any, root: Any) -> set[str]:
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:  # References may form a loop.
            continue
        seen.add(id(schema))
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        types.update(_NAMED_BY_VALUE.get(type(value), "") for value in _listed(schema.get("enum")))
        for union in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(union))
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(dig(root, *reference.split("/")[1:]))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
