"""Paths as users type them, which may be no path at all."""

import os
from collections.abc import Iterable
from pathlib import Path


def expand_home(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)


def find_path(name: str, folders: Iterable[Path] = (Path(),)) -> Path | None:
    """`name` from the first of the folders that has it."""
    candidates = (folder / expand_home(name) for folder in folders)
    # Path.exists raises for a name that is too long, and this may be a whole chat template.
    return next(filter(os.path.exists, candidates), None)
