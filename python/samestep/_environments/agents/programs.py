"""The user's tools and environment. A program is loaded once, and then begins each episode."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from samestep._environments import snapshots
from samestep._environments.agents.answers import BadInterface, as_reward, as_step, as_text
from samestep._environments.agents.tools import Tool, describe, run_tool, with_checked_arguments
from samestep._environments.rewards.calls import Signature, read_signature
from samestep._environments.rewards.loaders import Loader
from samestep._processes import in_this_process

Awaited = Callable[[Any], Any]  # Gives the value of what may be a coroutine.

_NOT_TOOLS = "reset", "get_reward", "close"


class Interface(NamedTuple):
    """What the training process needs to know about a program."""

    tools: list[Tool]
    reset: Signature | None = None  # None without an environment.
    class_name: str = ""
    has_step: bool = False
    has_get_reward: bool = False

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or self.has_get_reward


class Program:
    def __init__(
        self, tools: list[Loader], environment: Loader | None, options: dict[str, Any]
    ) -> None:
        self.name = environment.name if environment else "a tool"
        self.tools, self.environment, self.options = tools, environment, options

    def load(self, awaited: Awaited) -> Interface:
        functions = [loader.load() for loader in self.tools]
        pairs = [*zip(self.tools, functions, strict=True)]
        tools = [describe(loader.own_name, function, loader.name) for loader, function in pairs]
        self.functions = {loader.own_name: with_checked_arguments(x) for loader, x in pairs}
        own = self._load_environment(self.environment, awaited) if self.environment else None
        self.methods = [tool.name for tool in own.tools] if own else []
        self.interface = own._replace(tools=tools + own.tools) if own else Interface(tools)
        names = [tool.name for tool in self.interface.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise BadInterface(f"a tool called {repeated[0]} is listed twice")
        return self.interface

    def _load_environment(self, loader: Loader, awaited: Awaited) -> Interface:
        self.factory = loader.load()
        kind = self._class_of(self.factory, awaited)
        has_step, has_reset = (callable(getattr(kind, name, None)) for name in ("step", "reset"))
        if not has_reset:
            raise BadInterface(f"{self.name} is not a class with a method reset, nor makes one")
        # Beside a `step`, which gets the policy's text, other methods are only its helpers.
        members = [] if has_step else inspect.getmembers(kind, inspect.isfunction)
        names = [name for name, _ in members if not name.startswith("_") and name not in _NOT_TOOLS]
        tools = [describe(name, _method(kind, name), f"{self.name}.{name}") for name in names]
        reset = read_signature(f"{self.name}.reset", _method(kind, "reset"))
        return Interface(tools, reset, kind.__name__, has_step, hasattr(kind, "get_reward"))

    def _class_of(self, factory: Any, awaited: Awaited) -> type:
        """Only by calling a factory can one learn what it makes."""
        try:
            inspect.signature(factory).bind(**self.options)
        except TypeError as error:
            raise BadInterface(f"{self.name} does not take the options given: {error}") from None
        if inspect.isclass(factory):
            return factory
        example = awaited(factory(**self.options))
        if hasattr(example, "close"):
            awaited(example.close())
        return type(example)


def _method(kind: type, name: str) -> Any:
    """Without `self` in its signature."""
    method = getattr(kind, name)
    is_plain = inspect.isfunction(inspect.getattr_static(kind, name))
    return method.__get__(kind) if is_plain else method


class Session:
    """A program's part in one episode. A request names a method, and gives its one argument."""

    def __init__(self, program: Program, awaited: Awaited) -> None:
        self._program, self._awaited = program, awaited
        self._functions = dict(program.functions)
        self._instance: Any = None

    def reset(self, columns: dict[str, Any]) -> str:
        program = self._program
        assert program.interface.reset
        self._instance = self._call(program.factory, **program.options)
        for name in program.methods:
            self._functions[name] = with_checked_arguments(getattr(self._instance, name))
        opening = self._call(self._instance.reset, **program.interface.reset.select(columns))
        return "" if opening is None else as_text(opening)

    def step(self, action: str) -> tuple[str, float, bool]:
        return as_step(self._call(self._instance.step, action))

    def run(self, calls: list[tuple[str, dict[str, Any]]]) -> list[tuple[str, bool]]:
        return [run_tool(self._functions, *call, self._call) for call in calls]

    def get_reward(self, _: None) -> float:
        return as_reward(self._call(self._instance.get_reward))

    def snapshot(self, _: None) -> str:
        loader = self._program.environment
        assert loader
        return snapshots.take(self._instance, None if loader.why_local else loader.load)

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            self._call(self._instance.close)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return in_this_process(lambda: self._awaited(function(*args, **kwargs)))
