"""What runs in an episode's process: the user's environment or tools, with their answers checked.

A program is loaded once, before any fork. `load` says what the parent needs to know about it.
"""

import asyncio
import copy
import inspect
import json
import math
import reprlib
from typing import Any, NamedTuple

from samestep._environments.rewards.child import Signature, awaited, read_signature
from samestep._environments.rewards.loaders import Loader
from samestep._processes import in_this_process

# The engine's thread encodes the text, and every other episode would wait for a longer one.
_MAX_CHARACTERS = 1_000_000


class BadInterface(Exception):
    """The user's code broke the interface. The message says how, and has no traceback."""


class Program:
    name: str

    def load(self) -> Any:
        raise NotImplementedError

    def begin(self) -> None:
        """Called after the fork, which an event loop would not survive."""
        self._runner = asyncio.Runner()

    def close(self) -> None:
        """Called when the episode has been scored."""

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return in_this_process(lambda: awaited(function(*args, **kwargs), self._runner))


class EnvironmentProgram(Program):
    def __init__(self, loader: Loader, options: dict[str, Any]) -> None:
        self.name = loader.name
        self._loader = loader
        self._options = options
        self._instance: Any = None

    def load(self) -> Signature:
        self._class = self._loader.load()
        reset: Any = getattr(self._class, "reset", None)
        if not (inspect.isclass(self._class) and callable(reset) and hasattr(self._class, "step")):
            raise BadInterface("is not a class with the methods reset and step")
        try:
            inspect.signature(self._class).bind(**self._options)
        except TypeError as error:
            raise BadInterface(f"does not take the options given: {error}") from None
        if inspect.isfunction(inspect.getattr_static(self._class, "reset")):
            reset = reset.__get__(self._class)  # Leaves `self` out of the signature.
        self._reset = read_signature(f"{self.name}.reset", reset)
        return self._reset

    def reset(self, columns: dict[str, Any]) -> str:
        self._instance = self._call(self._class, **self._options)
        opening = self._call(self._instance.reset, **self._reset.select(columns))
        return "" if opening is None else _as_text(opening)

    def step(self, action: str) -> tuple[str, float, bool]:
        result = self._call(self._instance.step, action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise BadInterface(f"returned {reprlib.repr(result)}, not (observation, reward, done)")
        observation, reward, done = result
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise BadInterface(f"returned the reward {reprlib.repr(reward)}, not a finite number")
        if done not in (True, False):
            raise BadInterface(f"returned {reprlib.repr(done)} for done, not True or False")
        return "" if done else _as_text(observation), float(reward), bool(done)

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            self._call(self._instance.close)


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


class ToolProgram(Program):
    name = "a tool"

    def __init__(self, loaders: list[Loader]) -> None:
        self._loaders = loaders
        self._functions: dict[str, Any] = {}

    def load(self) -> list[Tool]:
        return [self._add(loader) for loader in self._loaders]

    def run(self, calls: list[tuple[str, dict[str, Any]]]) -> list[str]:
        return [self._answer(name, arguments) for name, arguments in calls]

    def _add(self, loader: Loader) -> Tool:
        # Not transformers' get_json_schema, which imports torch and does not check arguments.
        import pydantic

        name, function = loader.name.rpartition(":")[2], loader.load()
        if name in self._functions:
            raise BadInterface(f"called {name} is listed twice")
        if not inspect.isroutine(function) or _has_unnamed_parameter(function):
            raise BadInterface(
                f"must be a function whose parameters have names; {loader.name} is not"
            )
        try:
            self._functions[name] = pydantic.validate_call(function)
            parameters = pydantic.TypeAdapter(function).json_schema()
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(error).partition(". ")[0]
            raise BadInterface(
                f"has a type that JSON cannot hold: {loader.name}: {cause}"
            ) from None
        return Tool(name, inspect.getdoc(function) or "", parameters)

    def _answer(self, name: str, arguments: dict[str, Any]) -> str:
        """An error is returned as the tool's result, so that the model can correct its call."""
        import pydantic

        if name not in self._functions:
            return f"Error: there is no tool {name!r}. The tools are {', '.join(self._functions)}."
        try:
            result = self._call(self._functions[name], **arguments)
            if not isinstance(result, str):
                result = json.dumps(result, ensure_ascii=False, default=str)
            return _as_text(result)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: bad arguments. {'; '.join(faults)}."
        except BadInterface as error:
            return f"Error: {name} {error}."
        except BaseException as error:  # A tool that runs the model's code may meet exit().
            return _as_text(f"Error: {type(error).__name__}: {str(error)[:1000]}")


def _has_unnamed_parameter(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters)


def _as_text(text: Any) -> str:
    if not isinstance(text, str):
        raise BadInterface(f"returned {reprlib.repr(text)} where text belongs")
    if len(text) > _MAX_CHARACTERS:
        raise BadInterface(f"returned {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
    return text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
