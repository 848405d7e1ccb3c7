"""Finds the paths that users type, and tells their files from those of libraries."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

Locate = Callable[[str], Path | None]  # Gives the path that a name in a recipe stands for, if any.

# The folders of Samestep, the standard library and installed packages, each ending in a slash.
LIBRARIES = (
    str(Path(__file__).parents[1]) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def is_library(path: Path | str) -> bool:
    return "site-packages" in Path(path).parts or str(path).startswith(LIBRARIES)


@cache
def is_installed(package: str) -> bool:
    """Whether an imported package is a library, other than the standard one."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.stdlib_module_names and bool(file) and is_library(str(file))


def expand_home(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)


def find_path(name: str, folders: Iterable[Path] = (Path(),)) -> Path | None:
    """Looks for `name` in each of the folders in turn."""
    candidates = (folder / expand_home(name) for folder in folders)
    # Path.exists raises for a name that is too long, and this may be a whole chat template.
    return next(filter(os.path.exists, candidates), None)
