"""What runs inside a worker process: load the reward functions, then answer calls to them.

Every reply is either a result or, as a string, the reason why there is none.
"""

import asyncio
import copy
import inspect
import math
import reprlib
import signal
import traceback
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from samestep._core.paths import LIBRARIES
from samestep._core.terminal import escape_prints, printable
from samestep._environments.rewards.files_read import record_files_read
from samestep._environments.rewards.loaders import Loader
from samestep._errors import InputError
from samestep._processes import Channel, in_this_process

Reply = float | str | None  # For one sample: its score, why it has none, or None to be left out.


class Signature(NamedTuple):
    name: str
    required: list[str]
    accepted: list[str] | None  # None if it takes **kwargs.
    is_built_in: bool

    def select(self, arguments: dict[str, Any]) -> dict[str, Any]:
        names = arguments if self.accepted is None else self.accepted
        return {name: arguments[name] for name in names if name in arguments}

    def check(self, kind: str, given: set[str]) -> None:
        if missing := [name for name in self.required if name not in given]:
            raise InputError(
                f"The {kind} {self.name} requires {missing[0]!r}, but the data gives it "
                f"only {', '.join(sorted(given))}. Add that column or rename the parameter."
            )


class Call(NamedTuple):
    function: int
    per_sample: dict[str, list[Any]]
    per_group: dict[str, Any]


def main(parent: Channel) -> None:
    """The entry point of every worker. The first message is the function that it is to run."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the user's subprocesses.
    escape_prints()
    parent.recv()(parent)


def serve_rewards(loaders: list[Loader], parent: Channel) -> None:
    functions, signatures = [], []
    with record_files_read() as files_read:
        for loader in loaders:
            try:
                functions.append(in_this_process(loader.load))
                signatures.append(read_signature(loader.name, functions[-1]))
            except BaseException as error:
                return parent.send(f"{loader.name} raised {describe_error(error)}")
    parent.send((signatures, files_read))

    with asyncio.Runner() as runner:  # One loop for all calls, since async clients bind to theirs.
        while True:
            call: Call = parent.recv()
            ask = partial(_ask, call, functions[call.function], signatures[call.function], runner)
            try:
                answer = in_this_process(ask)
            except BaseException as error:  # sys.exit() in a reward is a failure like any other.
                answer = f"raised {describe_error(error)}"
            parent.send(answer)


def read_signature(name: str, function: Any) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    required = [p.name for p in named if p.default is p.empty]
    # It cannot go by __module__, which functools.wraps copies to a user's wrapper.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    accepted = None if takes_any else [p.name for p in named]
    return Signature(name, required, accepted, is_built_in=home.startswith("samestep."))


def awaited(result: Any, runner: asyncio.Runner) -> Any:
    return runner.get_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _ask(
    call: Call, function: Any, signature: Signature, runner: asyncio.Runner
) -> list[Reply] | str:
    count = len(call.per_sample["completions"])
    # A copy each, so that a function which consumes one sample's list leaves the others whole.
    arguments = {
        name: [copy.deepcopy(value) for _ in range(count)] for name, value in call.per_group.items()
    } | call.per_sample
    return _as_replies(awaited(function(**signature.select(arguments)), runner), count)


def _as_replies(result: Any, count: int) -> list[Reply] | str:
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        return f"returned {reprlib.repr(result)}, not a list with a score for each completion"
    scores = list(result)
    if len(scores) != count:
        return f"returned a list of {len(scores)} for {count} completions"
    return [None if score is None else _as_reply(score) for score in scores]


def _as_reply(score: Any) -> Reply:
    if hasattr(score, "__float__") and math.isfinite(score):
        return float(score)
    return f"returned {reprlib.repr(score)}, which is neither a finite number nor None"


def describe_error(error: BaseException) -> str:
    """The error, and the last line of the user's own code on the way to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(("<frozen", *LIBRARIES))]
    if isinstance(error, SyntaxError) and not own:
        return printable(f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})")
    place = f" ({own[-1].filename}, line {own[-1].lineno}, in {own[-1].name})" if own else ""
    return printable(f"{type(error).__name__}: {str(error)[:1000]}{place}")
