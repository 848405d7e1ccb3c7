"""Python functions as tools: what the model is told about them, and how its calls are answered."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samestep._environments.agents.answers import BadInterface, as_text


class Tool(NamedTuple):
    name: str
    docstring: str
    parameters: dict[str, Any]  # JSON Schema.


def schema_of(tool: Tool) -> dict[str, Any]:
    """Describes a tool in the form that transformers gives to templates, which models know."""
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


def describe(name: str, function: Any, place: str) -> Tool:
    """`place` names the function in messages."""
    # Not transformers' get_json_schema, which imports torch and does not check arguments.
    import pydantic

    if not inspect.isroutine(function) or _has_unnamed_parameter(function):
        raise BadInterface(f"a tool must be a function whose parameters have names; {place} is not")
    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        cause = str(error).partition(". ")[0]
        raise BadInterface(f"a tool has a type that JSON cannot hold: {place}: {cause}") from None
    return Tool(name, inspect.getdoc(function) or "", parameters)


def with_checked_arguments(function: Any) -> Any:
    import pydantic

    return pydantic.validate_call(function)


def run_tool(
    functions: Mapping[str, Any], name: str, arguments: dict[str, Any], call: Callable[..., Any]
) -> tuple[str, bool]:
    """The result, and whether it is an error, which the model is shown so that it can do better."""
    import pydantic

    if name not in functions:
        return f"Error: there is no tool {name!r}. The tools are {', '.join(functions)}.", True
    try:
        result = call(functions[name], **arguments)
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, default=str)
        return as_text(result), False
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        return f"Error: bad arguments. {'; '.join(faults)}.", True
    except BadInterface as error:
        return f"Error: {name} {error}.", True
    except BaseException as error:  # A tool that runs the model's code may meet exit().
        return as_text(f"Error: {type(error).__name__}: {str(error)[:1000]}"), True


def _has_unnamed_parameter(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters)
