"""Finds the header of a CSV or TSV file, which must name the question's column.

Above it may stand titles, `# comments`, Excel's `sep=;`, and lines such as `Exported,2024-01-05` if
an empty line follows them. Any other line as wide as the header may be a row, and is refused.
"""

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from samestep._data.rows import fold
from samestep._errors import InputError

MAX_TITLE_LINES = 20
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*,*\s*', re.IGNORECASE)  # Excel's convention.
_DELIMITERS = ",;\t|"
_HEADER_CHARS = 1 << 20  # How much of a line is searched for headings.
_VALUE = re.compile(r"[-+]?\d[\d.,]*|\S+ \S+ .*[.?!]")  # A number or a sentence.
_FIGURE = re.compile(r"\d[\d.,:/ TZ-]*")  # A number, a date or a time.
# The labels of metadata, such as an author or a date, above a table or below it.
DETAIL = re.compile(
    r"(((last|date) )?(modified|updated|edited|saved|created|exported|generated|printed|prepared|"
    r"reviewed|checked|approved|submitted|compiled|written)( (by|on|at|date))?|by|authors?|owner|"
    r"editor|reviewer|teacher|instructor|contact|version|revision|licen[cs]e|copyright|source|"
    r"(\w+ )?date|timestamp|file ?(name)?|(grand |sub)?total \w+|(row|record|question) count|"
    r"(average|mean|median|overall|final|max(imum)?|min(imum)?|number of) "
    r"(scores?|marks?|points|grade|rows|records|questions|items)) ?:?",
    re.IGNORECASE,
)


class Line(NamedTuple):
    """One of a file's first lines, cut by one delimiter."""

    place: int  # Counted from 0.
    text: str
    delimiter: str
    cells: list[str]  # Up to the last that is filled.

    @property
    def is_spaced(self) -> bool:
        return is_spaced(self.text, self.delimiter)

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#") and self.cells[0] != "#"  # "#" heads a column.

    @property
    def holds_values(self) -> bool:
        return any(map(_VALUE.fullmatch, self.cells))

    @property
    def is_detail(self) -> bool:
        """Whether the line is metadata, such as `Exported,2024-01-05`, and so not a header."""
        label, *rest = self.cells
        if not rest:
            return " " in label
        is_labelled = DETAIL.fullmatch(label) and not all(map(str.islower, rest))
        return bool(is_labelled or label.endswith(":") or any(map(_FIGURE.fullmatch, rest)))

    def names(self) -> set[str]:
        return {fold(cell) for cell in self.cells if cell}


def is_spaced(text: str, delimiter: str) -> bool:
    """Whether a space follows each delimiter, as in prose."""
    return text.count(delimiter) == text.count(f"{delimiter} ") > 0


def trimmed(cells: list[str]) -> list[str]:
    size = len(cells)
    while size and not cells[size - 1].strip():
        size -= 1
    return cells[:size]


def find_header(path: Path, head: list[str], keys: Collection[str]) -> Line:
    """Finds the first row of `head` that names one of `keys`, and is not a title."""
    wanted, delimiters = {fold(key) for key in keys}, _delimiters(path, head)
    header = None
    for place in range(len(head)):
        cuts = [_cut(head, place, delimiter) for delimiter in delimiters]
        if naming := [line for line in cuts if line.names() & wanted]:
            line = max(naming, key=lambda line: (len(line.names()), len(line.cells)))
            if header is None or _is_title_of(header, line, head, wanted):
                header = line
    sought = " or ".join(map(repr, keys))
    if header is None:
        raise InputError(
            f"{path}: no header names the column {sought} in the first {MAX_TITLE_LINES} lines; "
            f"the file starts with {''.join(head[:1]).strip()[:200]!r}. "
            "Add a header, or set input_key."
        )
    if first := _row_above(header, head):
        raise InputError(
            f"{path}, line {first.place + 1}: the first row, {first.text.strip()[:200]!r}, does "
            f"not name the column {sought}. If it is the header, set input_key. If it is a title, "
            "remove it. Otherwise add a header."
        )
    return header


def _delimiters(path: Path, head: list[str]) -> str:
    """The candidates in order of preference, which decides if several split a line equally well."""
    declared = SEPARATOR_LINE.fullmatch("".join(head[:1]))
    own = declared[1].strip('" ') if declared else ""
    return own + "\t" * (".tsv" in path.name.lower()) + _DELIMITERS


def _cut(head: list[str], place: int, delimiter: str) -> Line:
    text = head[place][:_HEADER_CHARS]
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return Line(place, text, delimiter, [cell.strip() for cell in trimmed(cells)])


def _is_title_of(upper: Line, lower: Line, head: list[str], wanted: set[str]) -> bool:
    """Of two lines that name a key, whether the upper is only a title or a comment."""
    if lower.holds_values:
        return False
    if upper.is_comment:
        return bool(upper.names() & lower.names() & wanted)
    stands_apart = len(upper.cells) == 1 or not _cut(head, lower.place - 1, lower.delimiter).cells
    rest = (_cut(head, place, lower.delimiter) for place in range(lower.place + 1, len(head)))
    below = next((line for line in rest if line.cells), None)
    if not stands_apart or below is None:
        return False
    return min(len(lower.cells), len(below.cells)) > len(upper.cells)


def _row_above(header: Line, head: list[str]) -> Line | None:
    """The first earlier line that looks like a row. If there is one, `header` may be data."""
    above = [_cut(head, place, header.delimiter) for place in range(header.place)]
    rows = [
        line
        for line in above
        if len(line.cells) >= len(header.cells)
        and not (line.is_comment or SEPARATOR_LINE.fullmatch(line.text))
        and (header.is_spaced or not line.is_spaced)
    ]
    if not rows or (len(rows) == 1 and len(header.cells) == 1):  # A title over one column.
        return None
    after_gap = any(not line.cells for line in above[rows[-1].place :])
    # An empty line proves little, since one may also follow a header.
    asks = any(cell.endswith("?") for cell in header.cells)
    is_preamble = "answer" in header.names() or (rows[0].is_detail and not asks)
    return None if after_gap and is_preamble and not header.holds_values else rows[0]
