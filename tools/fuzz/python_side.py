"""Runs one property under atheris, or measures the lines that a corpus reaches.

These are processes of their own: libFuzzer never returns, and measuring must start before imports.
"""

import gc
import sys
from importlib import import_module
from pathlib import Path
from types import FunctionType


def fuzz(name: str, flags: list[str]) -> None:
    import atheris

    check = getattr(import_module("fuzz.properties"), name)
    # atheris's import hook is passed over, in silence, by the loader of an editable install.
    for each in gc.get_objects():
        if isinstance(each, FunctionType) and str(each.__module__).startswith("samestep."):
            atheris.instrument_func(each)
    atheris.Setup([name, *flags], check)
    atheris.Fuzz()


def measure(name: str, corpus: str, *parsers: str) -> None:
    """Prints the lines reached and the lines there are."""
    import coverage

    meter = coverage.Coverage(data_file=None, include=parsers)
    with meter.collect():
        check = getattr(import_module("fuzz.properties"), name)
        for path in Path(corpus).iterdir():
            check(path.read_bytes())
    files = [meter.analysis2(parser) for parser in parsers]
    lines, missed = (sum(len(file[part]) for file in files) for part in (1, 3))
    print(lines - missed, lines)


if __name__ == "__main__":
    job, name, *rest = sys.argv[1:]
    if job == "fuzz":
        fuzz(name, rest)
    else:
        measure(name, *rest)
