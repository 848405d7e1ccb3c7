"""`samestep check`: judges gates on a run's metrics."""

import argparse

from samestep._core.terminal import print_result
from samestep._logs.gates import Verdict, check


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "metrics", metavar="METRICS", help="a run folder, or NeMo RL's metrics JSON"
    )
    parser.add_argument(
        "gates", nargs="+", metavar="EXPR", help="""a gate, as 'max(data["train/reward"]) > 0'"""
    )


def run(flags: argparse.Namespace) -> int:
    return print_verdicts([("", verdict) for verdict in check(flags.metrics, flags.gates)])


def print_verdicts(verdicts: list[tuple[str, Verdict]]) -> int:
    """Returns the exit status."""
    for label, verdict in verdicts:
        word = "PASS" if verdict.passed else "FAIL"
        print_result(f"{word}  {label}{verdict.expression}\n      {verdict.detail}")
    return 0 if all(verdict.passed for _, verdict in verdicts) else 1
