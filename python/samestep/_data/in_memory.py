"""Reads rows that were passed from Python: a Dataset, a DataFrame or a list of dicts."""

import sys
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from samestep._data.files import Opened
from samestep._data.rows import NumberedRows
from samestep._errors import InputError

NAME = "the data in memory"


def read_rows(rows: Any) -> Opened:
    if _is_a(rows, "pandas", "DataFrame"):
        import datasets

        rows = datasets.Dataset.from_pandas(rows, preserve_index=False)
    if _is_a(rows, "datasets", "Dataset") and rows.format["type"] != "custom":
        rows = rows.with_format(None)  # Or its cells would be tensors. A transform is kept.
    if isinstance(rows, Mapping):
        raise InputError(
            f"{NAME} is a {type(rows).__name__} of {[*rows]!s:.80}. Pass one split, as in "
            'dataset["train"], some rows, as in dataset.select(range(8)), or a list of dicts.'
        )
    if not (isinstance(rows, Sized) and isinstance(rows, Iterable)):
        raise InputError(
            f"{NAME} is a {type(rows).__name__}, which has no length. Pass a Dataset or a list. "
            "From a stream, make one with list(dataset.take(n))."
        )
    return Opened("row", _numbered(rows))


def _is_a(value: Any, library: str, name: str) -> bool:
    """Whoever has such a value has imported its library, which is slow."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))


def _numbered(rows: Iterable[Any]) -> NumberedRows:
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
            raise InputError(
                f"{NAME}, row {number}: {row!r:.60} is not a dict of columns, "
                'such as {"prompt": "What is 2 + 2?"}.'
            )
        yield number, dict(row)
