"""`samestep report`: writes an HTML page about runs."""

import argparse
from pathlib import Path

from samestep._commands.flags import add_flag
from samestep._core.terminal import print_notice
from samestep._logs.report.render import write_report


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="an exp_NNN folder, or a folder of them"
    )
    add_flag(parser, "-o --output", "report.html", "the page to write", type=Path, metavar="FILE")


def run(flags: argparse.Namespace) -> None:
    names, size = write_report(flags.runs, flags.output)
    print_notice(f"Wrote {flags.output} ({size / 1e6:.1f} MB): {', '.join(names)}")
