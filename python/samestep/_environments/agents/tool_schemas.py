"""Describes the user's functions to the model."""

import copy
from typing import Any

from samestep._environments.agents.programs import Tool


def schema_of(tool: Tool) -> dict[str, Any]:
    """In the shape that transformers gives to templates, and so the one that models know."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    description, meanings, _ = parse_google_format_docstring(tool.docstring)
    properties = copy.deepcopy(tool.parameters["properties"])
    for name, schema in properties.items():
        schema.pop("title", None)
        if meanings and name in meanings:
            schema["description"] = meanings[name]
    rest = {key: tool.parameters[key] for key in ("required", "$defs") if key in tool.parameters}
    parameters = {"type": "object", "properties": properties} | rest
    function = {"name": tool.name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}
