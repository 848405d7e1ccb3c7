"""Finds the files that the user's code reads as it loads, such as a rubric or an answer key."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep._core.paths import is_library


@contextmanager
def record_files_read() -> Iterator[set[str]]:
    """On leaving, the set holds absolute paths, with the user's modules that were imported.
    Files that it wrote are left out."""
    read: set[str] = set()
    written: set[str] = set()
    is_recording = True  # An audit hook cannot be removed.

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if is_recording and event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            opened = written if flags & (os.O_WRONLY | os.O_RDWR) else read
            opened.add(str(Path(os.fsdecode(path)).absolute()))

    sys.addaudithook(hear)
    imported = set(sys.modules)
    found: set[str] = set()
    try:
        yield found
    finally:
        is_recording = False
    data = {path for path in read - written if not path.endswith(".pyc")}
    # A module's source is not opened if it has been compiled.
    modules = [sys.modules.get(name) for name in set(sys.modules) - imported]
    code = {str(vars(each).get("__file__")) for each in modules if isinstance(each, ModuleType)}
    found.update(filter(_is_own, data | {x for x in code if x.endswith(".py")}))


def _is_own(path: str) -> bool:
    is_other = path.startswith(("/proc/", "/sys/", "/dev/")) or is_library(path)
    return not is_other and Path(path).is_file()
