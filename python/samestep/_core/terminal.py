"""Makes text from users, their files and their models safe to write to a terminal.

Escape codes could erase lines or retitle the window, so they are shown as text. Log files keep the
original characters, and a program that a reward starts writes to standard error unfiltered.
"""

import io
import logging
import re
import sys
import threading
import traceback
import warnings
from typing import Any

from samestep._core.secrets import redact, remember_variables

# Control characters, of which escape codes are made, but for the tab and the newline. Then the
# Unicode separators and overrides that break or reorder a line. Last the surrogates, which stand
# for a file name's undecodable bytes and would be written as those bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMAT_WARNING = warnings.formatwarning


def printable(text: str) -> str:
    r"""Hides secrets, and shows control characters as text, as in `\x1b[2J`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), redact(text))


def print_result(text: str) -> None:
    print(printable(text), flush=True)


def print_notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def escape_diagnostics() -> None:
    """Makes tracebacks, warnings and libraries' logs printable. For a process of Samestep's own."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda _, error, __: _print_traceback(error)
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = lambda failure: _print_traceback(failure.exc_value)
    warnings.formatwarning = lambda *parts, **named: printable(_FORMAT_WARNING(*parts, **named))
    logging.setLogRecordFactory(_PrintableRecord)


def escape_prints() -> None:
    """For a process that runs users' code, whose prints quote rows and replies.

    They all go to standard error, and so stay out of the command's output.
    """
    remember_variables()
    descriptor = io.BufferedWriter(io.FileIO(2, "w", closefd=False))
    sys.stdout = sys.stderr = _PrintableStream(
        descriptor, sys.stderr.encoding, "backslashreplace", line_buffering=True
    )


def _print_traceback(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):  # A thread raises this to end quietly.
        sys.stderr.write(printable("".join(traceback.format_exception(error))))


class _PrintableRecord(logging.LogRecord):
    def __init__(self, *parts: Any, **named: Any) -> None:
        super().__init__(*parts, **named)
        if self.exc_info:  # A formatter uses this text if it is there.
            self.exc_text = printable("".join(traceback.format_exception(*self.exc_info))).rstrip()

    def getMessage(self) -> str:
        return printable(super().getMessage())


class _PrintableStream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        redraw = "\r" if text.startswith("\r") else ""  # As a progress bar does to its own line.
        super().write(redraw + printable(text.removeprefix(redraw)))
        return len(text)

    def isatty(self) -> bool:
        return False  # So that libraries do not send colours, which would be shown as text.
