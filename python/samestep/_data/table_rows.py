"""Rows of a CSV or TSV file, under a header that may follow titles."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from samestep._data.rows import MAX_COLUMNS, NumberedRows
from samestep._data.table_filter import AmbiguousLine, RowFilter
from samestep._data.table_header import MAX_TITLE_LINES, Line, find_header, trimmed
from samestep._errors import InputError
from samestep._files import MAX_ROW_SIZE


def table_rows(path: Path, lines: Iterator[str], question_keys: Collection[str]) -> NumberedRows:
    """The header must name one of `question_keys`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    head = list(itertools.islice(lines, MAX_TITLE_LINES))
    header = find_header(path, head, question_keys)
    records = _Records(itertools.chain(head[header.place :], lines), header)
    try:
        row_filter = RowFilter(
            header, _headings(next(records)), head[: header.place], question_keys
        )
        for cells in records:
            if row_filter.admits(records.number, records.first_line, cells):
                yield records.number, _row(row_filter.names, trimmed(cells))
        row_filter.end_table()
    except AmbiguousLine as error:
        raise InputError(f"{path}, {error}") from None
    except csv.Error as error:
        raise InputError(
            f"{path}, line {records.number}: {error}. Give each column its own heading, put cells "
            f"that hold {header.delimiter!r} in quotes, and double the quotes inside them. "
            "Remove a line that is not a row."
        ) from error


class _Records(Iterator[list[str]]):
    """A csv.reader that knows where its latest record began, and how that line was written."""

    def __init__(self, lines: Iterator[str], header: Line) -> None:
        self.number, self.first_line = 0, ""
        self._lines_above = header.place
        self._reader = csv.reader(
            map(self._note, lines),
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            strict=True,
        )

    def __next__(self) -> list[str]:
        self.number, self.first_line = self._lines_above + self._reader.line_num + 1, ""
        return next(self._reader)

    def _note(self, line: str) -> str:
        self.first_line = self.first_line or line
        return line


def _headings(cells: list[str]) -> list[str]:
    names = [name.strip() for name in trimmed(cells)]
    if len(names) > MAX_COLUMNS:
        raise csv.Error(f"more than {MAX_COLUMNS:,} columns")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise csv.Error(f"two columns are called {twice[0]!r}")
    return names


def _row(names: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) > len(names):
        raise csv.Error(f"{len(cells)} cells under {len(names)} headings")
    return {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
