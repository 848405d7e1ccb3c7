"""Rows of a CSV or TSV file, under a header that may follow titles."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from samestep._data.rows import MAX_COLUMNS, Rows, fold
from samestep._errors import InputError
from samestep._files import MAX_ROW_SIZE

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_HEADER_CHARS = 1 << 20  # How much of a line is searched for headings.


def table_rows(path: Path, lines: Iterator[str], question_keys: Collection[str]) -> Rows:
    """The header is the line that names one of `question_keys`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    index, delimiter = _find_header(path, head, question_keys)
    spaced = head[index].count(delimiter) == head[index].count(f"{delimiter} ") > 0
    lines = itertools.chain(head[index:], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = index + 1
    try:
        names = _headings(next(reader))
        line = index + reader.line_num + 1
        for cells in map(_trimmed, reader):
            if len(cells) > len(names):
                raise csv.Error(f"{len(cells)} cells under {len(names)} headings")
            if cells and [cell.strip() for cell in cells] != names:  # Joined files repeat it.
                pairs = itertools.zip_longest(names, cells, fillvalue="")
                yield line, {name: cell for name, cell in pairs if name}
            line = index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Give each column its own heading, put cells that hold "
            f"{delimiter!r} in quotes, and double the quotes inside them."
        ) from error


def _find_header(path: Path, head: list[str], keys: Collection[str]) -> tuple[int, str]:
    """The header's index in `head`, and the delimiter that cuts it into the most names."""
    wanted = {fold(key) for key in keys}
    delimiters = "\t" if ".tsv" in path.name.lower() else ""
    found = []
    for (index, line), delimiter in itertools.product(enumerate(head), delimiters + _DELIMITERS):
        reader = csv.reader([line[:_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True)
        names = {fold(cell) for cell in next(reader, [])} - {""}
        if names & wanted:
            found.append((len(names), index, delimiter))
    if not found:
        raise InputError(
            f"{path}: no header names the column {' or '.join(map(repr, keys))} in the first "
            f"{_MAX_TITLE_LINES} lines; the file starts with {''.join(head[:1]).strip()[:200]!r}. "
            "Add a header, or set input_key."
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _headings(cells: list[str]) -> list[str]:
    names = [name.strip() for name in _trimmed(cells)]
    if len(names) > MAX_COLUMNS:
        raise csv.Error(f"more than {MAX_COLUMNS:,} columns")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise csv.Error(f"two columns are called {twice[0]!r}")
    return names


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
