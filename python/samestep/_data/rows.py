"""A dataset's row, whichever kind of file it came from, and the limits on one."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from samestep._errors import InputError

Row = dict[str, Any]
# Each row with its line in a text file, or else with its number.
NumberedRows = Iterator[tuple[int, Row]]

MAX_COLUMNS = 16_384  # As in Excel. Every row is given each column that any other has.
_MAX_DEPTH = 128  # Pickling and copying recurse.
TOO_DEEP = f"the row nests more than {_MAX_DEPTH} deep. Write that value as text."


@functools.lru_cache(4096)
def fold(name: str) -> str:
    """Normalises a column's name, so that case, spaces, hyphens and underscores do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def cell(row: Row, key: str) -> Any:
    if row.get(key) is not None:
        return row[key]
    return next((v for name, v in row.items() if v is not None and fold(name) == fold(key)), None)


def refuse_depth(row: Row) -> None:
    level: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in members for value in each if isinstance(value, (dict, list))]
        if not level:
            return
    raise InputError(TOO_DEEP)
