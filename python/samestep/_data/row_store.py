"""Keeps a dataset's rows for the length of a run."""

import pickle
import shutil
import threading
import weakref
from array import array
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from samestep._data.rows import Row
from samestep._errors import InputError
from samestep._files import MAX_ROW_SIZE

_BYTES_IN_MEMORY = 1 << 24  # A larger dataset moves to an unnamed file in TMPDIR.


def _scratch_file() -> IO[bytes]:
    return SpooledTemporaryFile(_BYTES_IN_MEMORY)


class RowStore:
    """Rows are pickled end to end. All of them are appended before any is read."""

    def __init__(self, saved: Path | None = None, offsets: Any = None) -> None:
        """It is empty, unless it is given another's copy and offsets."""
        self.offsets = offsets if saved else array("q", [0])
        self._file: IO[bytes] = saved.open("rb") if saved else _scratch_file()
        self._lock = threading.Lock()  # The engine reads rows from several threads.
        weakref.finalize(self, self._file.close)

    def __getitem__(self, index: int) -> Row:
        start, end = self.offsets[index], self.offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            row: Row = pickle.loads(self._file.read(end - start))
        return row

    def copy_to(self, file: IO[bytes]) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def append(self, row: Row) -> None:
        try:
            packed = pickle.dumps(row)
        except (pickle.PicklingError, TypeError, AttributeError) as error:  # Of rows in memory.
            raise InputError(f"a value cannot be sent to the reward: {error}.") from error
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
        self.offsets.append(self.offsets[-1] + len(packed))
