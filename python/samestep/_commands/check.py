"""The flags and the console of `samestep check`."""

import argparse

from samestep._core.terminal import printable
from samestep._logs.gates import Verdict, check


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "metrics", metavar="METRICS", help="a run folder, or NeMo RL's metrics JSON"
    )
    parser.add_argument(
        "gates", nargs="+", metavar="EXPR", help="""such as 'max(data["train/reward"]) > 0'"""
    )


def run(flags: argparse.Namespace) -> int:
    return print_verdicts([("", verdict) for verdict in check(flags.metrics, flags.gates)])


def print_verdicts(verdicts: list[tuple[str, Verdict]]) -> int:
    """Gives the exit status."""
    for label, verdict in verdicts:
        word = "PASS" if verdict.passed else "FAIL"
        print(printable(f"{word}  {label}{verdict.expression}\n      {verdict.detail}"), flush=True)
    return 0 if all(verdict.passed for _, verdict in verdicts) else 1
