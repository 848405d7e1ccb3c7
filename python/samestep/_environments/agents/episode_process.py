"""What runs in the forked process of one episode. It answers in lines of JSON."""

import json
import os
import pickle
import random
import socket
import sys
from typing import Any, NamedTuple, NoReturn

from samestep._environments.agents.programs import BadInterface, Program
from samestep._environments.rewards.child import describe_error
from samestep._processes import in_this_process

CLOSE = "close"


class Request(NamedTuple):
    ticket: int
    method: str  # A method of the program. CLOSE comes last, and gets no answer.
    argument: Any = None
    seed: int | None = None  # Marks an episode's first request.


class Answer(NamedTuple):
    ticket: int
    result: Any
    error: str = ""


def run_episode(program: Program, request: Request, link: socket.socket) -> NoReturn:
    _seed_globals(request.seed or 0)
    program.begin()
    requests = link.makefile("rb")
    while request.method != CLOSE:
        link.sendall(json.dumps(_answer(program, request)).encode() + b"\n")
        request = pickle.load(requests)
    try:
        in_this_process(program.close)
    except BaseException as error:  # The episode has been scored, so this costs nothing.
        print(f"{program.name} raised {describe_error(error)}", file=sys.stderr)
    sys.stderr.flush()
    os._exit(0)


def _answer(program: Program, request: Request) -> Answer:
    try:
        method = getattr(program, request.method)
        return Answer(request.ticket, in_this_process(lambda: method(request.argument)))
    except BadInterface as error:
        return Answer(request.ticket, None, f"{program.name}.{request.method} {error}")
    except BaseException as error:
        return Answer(request.ticket, None, f"{program.name} raised {describe_error(error)}")


def _seed_globals(seed: int) -> None:
    """After a fork, `random` would differ on each run, and NumPy's be the same in every episode."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed % 2**63)
