"""Reads rows from JSONL, JSON, CSV and Parquet files, as people and their programs save them."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from samestep._data.json_rows import json_rows
from samestep._data.rows import NumberedRows
from samestep._data.table_rows import table_rows
from samestep._errors import InputError
from samestep._files import join_lines, open_bytes, read_pieces, refuse_expansion

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_SNIFFED_LINES = 20


class Opened(NamedTuple):
    unit: str  # What the rows' numbers count: "line" or "row".
    rows: NumberedRows
    is_table: bool = False  # A spreadsheet may have written it.
    files: tuple[Path, ...] = ()  # That hold the rows.


def read_rows(path: Path, question_keys: Collection[str]) -> Opened:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return Opened("row", _parquet_rows(path))
    pieces = read_pieces(path)
    head = list(itertools.islice(pieces, _SNIFFED_LINES))
    first = next((piece.strip() for piece in head if piece.strip()), "")
    pieces = itertools.chain(head, pieces)
    if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and first[:1] not in "[{"):
        return Opened("line", table_rows(path, join_lines(path, pieces), question_keys), True)
    if suffix == ".json" or first == "{" or first.startswith("["):
        return Opened("line", json_rows(path, "".join(pieces), 1))
    lines = enumerate(join_lines(path, pieces), 1)
    return Opened("line", (row for n, line in lines for row in json_rows(path, line, n)))


def _parquet_rows(path: Path) -> NumberedRows:
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            refuse_expansion(path, sum(group.total_byte_size for group in groups))
            batches = table.iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, OverflowError) as error:  # The second: a year past 9999.
            raise InputError(f"{path} cannot be read as Parquet: {error}") from error
