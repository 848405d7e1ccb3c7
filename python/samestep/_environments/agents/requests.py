"""The requests that an episode's session gets, and its answers, wherever it runs."""

import sys
from typing import Any, NamedTuple

from samestep._environments.agents.answers import BadInterface
from samestep._environments.agents.programs import Awaited, Interface, Program, Session
from samestep._environments.rewards.calls import describe_error
from samestep._processes import in_this_process

CLOSE = "close"


class Request(NamedTuple):
    ticket: int
    method: str  # A method of the session. CLOSE comes last, and gets no answer.
    argument: Any = None
    seed: int | None = None  # Marks an episode's first request.


class Answer(NamedTuple):
    ticket: int
    result: Any
    error: str = ""


def load(program: Program, awaited: Awaited) -> Interface | str:
    """A text says why it failed."""
    try:
        return in_this_process(lambda: program.load(awaited))
    except BadInterface as error:
        return str(error)
    except BaseException as error:
        return f"{program.name} raised {describe_error(error)}"


def answer(session: Session, name: str, request: Request) -> Answer:
    try:
        method = getattr(session, request.method)
        return Answer(request.ticket, in_this_process(lambda: method(request.argument)))
    except BadInterface as error:
        return Answer(request.ticket, None, f"{name}.{request.method} {error}")
    except BaseException as error:
        return Answer(request.ticket, None, f"{name} raised {describe_error(error)}")


def close(session: Session, name: str) -> None:
    try:
        in_this_process(session.close)
    except BaseException as error:  # The episode has ended, so this costs nothing.
        print(f"{name} raised {describe_error(error)}", file=sys.stderr)
