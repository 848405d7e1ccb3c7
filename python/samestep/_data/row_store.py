"""Keeps a dataset's rows for the length of a run."""

import os
import pickle
import tempfile
import weakref
from array import array
from typing import IO

from samestep._core.files import MAX_ROW_SIZE
from samestep._data.rows import Row
from samestep._errors import InputError

_BYTES_IN_MEMORY = 1 << 24


class RowStore:
    """Rows are pickled end to end. All but the latest are in a temporary file that has no name, so
    that those which are skipped, or not yet needed, take no memory."""

    def __init__(self) -> None:
        self._offsets = array("q", [0])
        self._latest = bytearray()
        self._bytes_in_file = 0
        self._file: IO[bytes] | None = None

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        packed: bytes | bytearray
        if self._file and start < self._bytes_in_file:
            packed = os.pread(self._file.fileno(), end - start, start)
        else:
            packed = self._latest[start - self._bytes_in_file : end - self._bytes_in_file]
        row: Row = pickle.loads(packed)
        return row

    def append(self, row: Row) -> None:
        packed = pickle.dumps(row)
        if len(packed) > MAX_ROW_SIZE:
            raise InputError(f"the row is larger than {MAX_ROW_SIZE:,} bytes. Remove it.")
        self._latest += packed
        self._offsets.append(self._offsets[-1] + len(packed))
        if len(self._latest) > _BYTES_IN_MEMORY:
            self._write_latest()

    def _write_latest(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(self._latest)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"the rows cannot be kept in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room for the dataset."
            ) from error
        self._bytes_in_file, self._latest = self._offsets[-1], bytearray()
