"""Runs a program, and turns its failure into a reason that can be shown."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.machine import BENCH


class CannotRun(Exception):
    pass


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=BENCH, env={**os.environ, **(env or {})}, capture_output=True, text=True
        )
    except OSError as error:
        raise CannotRun(str(error)) from error
    if done.returncode != 0:
        last_words = (done.stderr.strip() or done.stdout.strip()).splitlines()[-8:]
        raise CannotRun("\n".join([f"exit status {done.returncode}", *last_words]))
    return done.stdout
