"""`samestep report`: runs as one HTML page that needs no server and no network."""

import argparse
import sys
from pathlib import Path

from samestep._core.terminal import printable
from samestep._errors import InputError

_OPENING = b'<!doctype html>\n<html lang="en" data-generator="samestep">'


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="an exp_NNN folder, or a folder of them"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", metavar="FILE", help="(report.html)"
    )


def run(arguments: argparse.Namespace) -> None:
    from samestep._logs.report.render import render
    from samestep._logs.report.runs import read_runs

    output: Path = arguments.output
    try:
        _spare_other_files(output)
        runs = read_runs(arguments.runs)
        page = render(runs)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None
    names = ", ".join(each.name for each in runs)
    print(printable(f"Wrote {output} ({len(page) / 1e6:.1f} MB): {names}"), file=sys.stderr)


def _spare_other_files(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if file.read(len(_OPENING)) not in (_OPENING, b""):
                raise InputError(f"{output} exists and is not a report. Name another with -o.")
