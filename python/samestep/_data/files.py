"""Reads rows from JSONL, JSON, CSV and Parquet files, as people and their programs save them."""

import csv
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from samestep._errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # Each row with its line in a text file, or else its number.

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_CELL_CHARS = 1 << 26
_UNDECODED = re.compile("[\udc80-\udcff]")  # What surrogateescape makes of a stray byte.
_VALUE_START = re.compile(r"[^\s,]")
_JSON = json.JSONDecoder(strict=False)  # Allows a raw tab inside a string.


@functools.lru_cache(4096)
def fold(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_rows(path: Path, question_keys: Collection[str]) -> tuple[str, Rows]:
    """What the numbers count ("line" or "row"), and the rows. A table's header is the line that
    names one of `question_keys`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return "row", _parquet_rows(path)
    lines = read_lines(path)
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    first = next((line.strip() for line in head if line.strip()), "")
    lines = itertools.chain(head, lines)
    if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and first[:1] not in "[{"):
        return "line", _table_rows(path, lines, *_find_header(path, head, question_keys))
    if suffix == ".json" or first == "{" or first.startswith("["):
        return "line", _json_rows(path, "".join(lines), 1)
    return "line", (row for n, line in enumerate(lines, 1) for row in _json_rows(path, line, n))


def read_lines(path: Path) -> Iterator[str]:
    """A text file's lines, ending in \\n, whichever Unicode encoding and line ends it has."""
    try:
        with _open(path) as file:
            start = file.read(4)
            file.seek(0)
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{path} is a workbook or an archive. Save it as CSV UTF-8.")
            text = io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape")
            for number, line in enumerate(text, 1):
                if not line.isascii() and _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.")
                yield line.removeprefix("\ufeff")  # Files joined end to end keep their marks.
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _json_rows(path: Path, text: str, line: int) -> Rows:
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
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}: a value is too deep or too long.") from error
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {line}: write each row as {{"column": value, ...}}.')
        yield line, row
    if in_array:
        raise InputError(f"{path}, line {line}: the array never closes. Is the file cut short?")


def _find_header(path: Path, head: list[str], keys: Collection[str]) -> tuple[int, str]:
    """The header's index in `head`, and the delimiter that cuts it into the most names."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARS))
    wanted = {fold(key) for key in keys}
    delimiters = "\t" if ".tsv" in path.name.lower() else ""
    found = []
    for (index, line), delimiter in itertools.product(enumerate(head), delimiters + _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = {fold(cell) for cell in cells} - {""}
        if names & wanted:
            found.append((len(names), index, delimiter))
    if not found:
        raise InputError(
            f"{path}: no header names the column {next(iter(keys))!r}; the file starts with "
            f"{''.join(head[:1]).strip()[:200]!r}. Add a header, or set input_key."
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _table_rows(path: Path, lines: Iterable[str], header_index: int, delimiter: str) -> Rows:
    lines = itertools.islice(lines, header_index, None)
    header = next(lines)
    spaced = header.count(delimiter) == header.count(f"{delimiter} ") > 0
    reader = csv.reader(
        itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = header_index + 1
    try:
        names = [name.strip() for name in _trimmed(next(reader))]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are called {twice[0]!r}")
        line += 1
        for cells in map(_trimmed, reader):
            if len(cells) > len(names):
                raise csv.Error(f"{len(cells)} cells under {len(names)} headings")
            if cells and [cell.strip() for cell in cells] != names:  # Joined files repeat it.
                pairs = itertools.zip_longest(names, cells, fillvalue="")
                yield line, {name: cell for name, cell in pairs if name}
            line = header_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Give each column its own heading, put cells that hold "
            f"{delimiter!r} in quotes, and double the quotes inside them."
        ) from error


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
