"""`samestep train`."""

import argparse

from samestep._commands.check import print_verdicts
from samestep._commands.flags import add_recipe_flags, recipe_and_overrides
from samestep._run.train import train_on_this_rank

_RUN_AGAIN = 75  # EX_TEMPFAIL: the run stopped at its time limit, and the same command resumes it.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_recipe_flags(parser)
    parser.usage = f"{parser.usage} [--fresh]"
    parser.add_argument(
        "--fresh", action="store_true", help="start again, and set the earlier run aside"
    )


def run(flags: argparse.Namespace) -> int:
    recipe, overrides = recipe_and_overrides(flags)
    result = train_on_this_rank(recipe, overrides, fresh=flags.fresh, owns_process=True)
    if not result.finished:
        return _RUN_AGAIN
    return print_verdicts([(f"{name}: ", verdict) for name, verdict in result.gates.items()])
