"""Rows as JSON objects."""

import json
import re
from pathlib import Path

from samestep._data.rows import TOO_DEEP, NumberedRows
from samestep._errors import InputError

_VALUE_START = re.compile(r"[^\s,]")
_JSON = json.JSONDecoder(strict=False)  # Allows a raw tab inside a string.


def json_rows(path: Path, text: str, line: int) -> NumberedRows:
    """The objects in `text`, in an array or not. Decoded singly, for their lines and for memory."""
    position = counted = 0
    in_array = False
    while start := _VALUE_START.search(text, position):
        position = start.start()
        line += text.count("\n", counted, position)
        counted = position
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue
        try:
            row, position = _JSON.raw_decode(text, position)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, min(error.pos, len(text.rstrip())))
            near = text[max(counted, error.pos - 20) : error.pos + 20].strip()
            raise InputError(
                f"{path}, line {line}: not valid JSON near {near!r} ({error.msg}). "
                "Mend the line or remove it."
            ) from error
        except RecursionError:
            raise InputError(f"{path}, line {line}: {TOO_DEEP}") from None
        except ValueError:  # Python's limit on an integer's digits.
            raise InputError(f"{path}, line {line}: a number is too long. Quote it.") from None
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {line}: write each row as {{"column": value, ...}}.')
        yield line, row
    if in_array:
        raise InputError(f"{path}, line {line}: the array never closes. Is the file cut short?")
