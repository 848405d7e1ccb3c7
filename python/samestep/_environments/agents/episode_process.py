"""What runs in the forked process of one episode. It answers in lines of JSON."""

import asyncio
import json
import os
import pickle
import random
import socket
import sys
from functools import partial
from typing import NoReturn

from samestep._environments.agents.programs import Program, Session
from samestep._environments.agents.requests import CLOSE, Request, answer, close
from samestep._environments.rewards.child import awaited


def run_episode(program: Program, request: Request, link: socket.socket) -> NoReturn:
    _seed_globals(request.seed or 0)
    session = Session(program, partial(awaited, runner=asyncio.Runner()))
    requests = link.makefile("rb")
    while request.method != CLOSE:
        link.sendall(json.dumps(answer(session, program.name, request)).encode() + b"\n")
        request = pickle.load(requests)
    close(session, program.name)
    sys.stderr.flush()
    os._exit(0)


def _seed_globals(seed: int) -> None:
    """After a fork, `random` would differ on each run, and NumPy's be the same in every episode."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed % 2**63)
