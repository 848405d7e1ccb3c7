"""Users' code may fork. Only the process that was asked may go on to answer."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def in_this_process(work: Callable[[], Result]) -> Result:
    """Calls `work`. A fork of this process that leaves `work` ends, as it would in a script.

    Its answer would otherwise be taken for that of the next call, and so would each one after it.
    """
    asked = os.getpid()
    try:
        result = work()
    except BaseException as error:
        if os.getpid() == asked:
            raise
        status = _exit_status(error)
    else:
        if os.getpid() == asked:
            return result
        status = 0
    with contextlib.suppress(Exception):
        sys.stderr.flush()
    os._exit(status)  # Unwinding would close the event loop that it shares with its parent.


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    with contextlib.suppress(Exception):
        traceback.print_exception(error)
    return 1
