"""One call of a reward function: what it is given, and how its answer is read.

Every answer is either a result or, as a string, the reason why there is none.
"""

import copy
import inspect
import json
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from samestep._core.paths import LIBRARIES
from samestep._core.secrets import redact, without_keys
from samestep._core.terminal import printable
from samestep._environments.notes import Notes
from samestep._environments.snapshots import Environments
from samestep._errors import InputError
from samestep._processes import ending_forks

Reply = float | str | None  # For one sample: its score, why it has none, or None to be left out.
HELPERS = "trainer_state", "log_metric", "log_extra"  # The arguments that are not lists.
ENVIRONMENTS = "environments"


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class that rewards read."""

    global_step: int = 0  # The steps that the sampler's weights have been trained for.
    max_steps: int = 1  # In an evaluation too, since rewards divide by it.
    epoch: float = 0.0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


class Signature(NamedTuple):
    name: str
    required: list[str]
    named: list[str]
    takes_any: bool  # Through **kwargs.
    is_built_in: bool
    is_async: bool

    def accepts(self, name: str) -> bool:
        return self.takes_any or name in self.named

    def select(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self.accepts(name)}

    def check(self, kind: str, given: set[str]) -> None:
        if missing := [name for name in self.required if name not in given]:
            raise InputError(
                f"The {kind} {self.name} requires {missing[0]!r}, but the data gives it only "
                f"{', '.join(sorted(given - {*HELPERS}))}. Add that column or rename the parameter."
            )


class Call(NamedTuple):
    function: int
    per_sample: dict[str, list[Any]]
    per_group: dict[str, Any]
    state: TrainerState


class Answered(NamedTuple):
    replies: list[Reply]
    notes: list[Notes]


def read_signature(name: str, function: Any) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    required = [p.name for p in named if p.default is p.empty]
    # It cannot go by __module__, which functools.wraps copies to a user's wrapper.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    names = [p.name for p in named]
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return Signature(name, required, names, takes_any, home.startswith("samestep."), is_async)


def answer(
    call: Call, function: Any, signature: Signature, awaited: Callable[[Any], Any]
) -> Answered | str:
    """`awaited` gives the value of what may be a coroutine."""
    log = _Log(call)
    try:
        with ending_forks():
            return log.answered(awaited(function(**_arguments(call, signature, log))))
    except BaseException as error:  # sys.exit() in a reward is a failure like any other.
        return f"raised {describe_error(error)}"


async def answer_async(call: Call, function: Any, signature: Signature) -> Answered | str:
    log = _Log(call)
    try:
        with ending_forks():
            return log.answered(await function(**_arguments(call, signature, log)))
    except BaseException as error:
        return f"raised {describe_error(error)}"


class _Log:
    """Collects what a function gives to TRL's log_metric and log_extra."""

    def __init__(self, call: Call) -> None:
        self.count = len(call.per_sample["completions"])
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras[str(column)] += json.loads(json.dumps([*values], default=_as_json))

    def answered(self, result: Any) -> Answered | str:
        if isinstance(replies := _as_replies(result, self.count), str):
            return replies
        for column, values in self._extras.items():
            if len(values) != self.count:
                return f"gave log_extra {len(values)} of {column!r} for {self.count} completions"
        means = {f"custom/{name}": fmean(values) for name, values in self._metrics.items()}
        extras = ({column: x[i] for column, x in self._extras.items()} for i in range(self.count))
        return Answered(replies, [Notes(means, each) for each in extras])


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _arguments(call: Call, signature: Signature, log: _Log) -> dict[str, Any]:
    """A column wins over a helper of its name."""
    helpers = dict(zip(HELPERS, (call.state, log.log_metric, log.log_extra), strict=True))
    # A copy each, so that a function which consumes one sample's list leaves the others whole.
    columns = {
        name: [copy.deepcopy(value) for _ in range(log.count)]
        for name, value in signature.select(call.per_group).items()
    }
    per_sample = signature.select(call.per_sample)
    if ENVIRONMENTS in per_sample:
        per_sample[ENVIRONMENTS] = Environments(per_sample[ENVIRONMENTS])
    return signature.select(helpers) | columns | per_sample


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
    text = without_keys(redact(str(error))[:2000])[:1000]  # Cut last, so that no half key is left.
    return printable(f"{type(error).__name__}: {text}{place}")
