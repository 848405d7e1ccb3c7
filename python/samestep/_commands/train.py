"""`samestep train`."""

import argparse

from samestep._commands.check import print_verdicts
from samestep._run.preparation import add_recipe_flags, recipe_and_overrides
from samestep._run.train import take_part

_RUN_AGAIN = 75


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_recipe_flags(parser)
    parser.usage = f"{parser.usage} [--fresh]"
    parser.add_argument(
        "--fresh", action="store_true", help="start again, and set the earlier run aside"
    )


def run(flags: argparse.Namespace) -> int:
    result = take_part(*recipe_and_overrides(flags), None, fresh=flags.fresh, owns_process=True)
    if not result.finished:
        return _RUN_AGAIN
    return print_verdicts([(f"{name}: ", verdict) for name, verdict in result.gates.items()])
