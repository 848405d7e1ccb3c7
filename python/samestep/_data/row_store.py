"""Keeps a dataset's rows for the length of a run."""

import pickle
import threading
import weakref
from array import array
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._data.rows import Row
from samestep._errors import InputError
from samestep._files import MAX_ROW_SIZE

_BYTES_IN_MEMORY = 1 << 24  # A larger dataset moves to an unnamed file in TMPDIR.


class RowStore:
    """Rows are pickled end to end. All of them are appended before any is read."""

    def __init__(self) -> None:
        self._offsets = array("q", [0])
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()  # The engine reads rows from several threads.
        weakref.finalize(self, self._file.close)

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            row: Row = pickle.loads(self._file.read(end - start))
        return row

    def as_arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """For MappedRows."""
        return np.memmap(self._file, np.uint8, "r"), np.array(self._offsets)

    def append(self, row: Row) -> None:
        packed = pickle.dumps(row)
        if len(packed) > MAX_ROW_SIZE:
            raise InputError(f"the row is larger than {MAX_ROW_SIZE:,} bytes. Remove it.")
        try:
            self._file.write(packed)
            self._file.flush()  # So that a full disk is reported here, and not by a later read.
        except OSError as error:
            raise InputError(
                f"the rows cannot be kept in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room for the dataset."
            ) from error
        self._offsets.append(self._offsets[-1] + len(packed))


class MappedRows:
    """A RowStore's rows, from the cache."""

    def __init__(self, packed: NDArray[Any], offsets: NDArray[Any]) -> None:
        self._packed, self._offsets = np.asarray(packed), np.asarray(offsets)

    def __getitem__(self, index: int) -> Row:
        row: Row = pickle.loads(self._packed[self._offsets[index] : self._offsets[index + 1]].data)
        return row
