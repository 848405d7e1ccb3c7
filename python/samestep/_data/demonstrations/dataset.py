"""One dataset of demonstrations, tokenised once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._data.cache import Cache
from samestep._data.demonstrations.tokenising import RECORD, Tokenised, Tokeniser
from samestep._data.files import Opened
from samestep._errors import InputError
from samestep._text import Text

_HEADER = 2  # The tokens' file begins with the number of rows and the largest id.


class CachedDataset:
    """Its tokens are mapped, so only those of the rows in use take memory."""

    def __init__(
        self, name: str, opened: Opened, split: str | None, tokeniser: Tokeniser, text: Text
    ) -> None:
        self.name, self._unit = name, opened.unit
        cache = Cache(name, opened.files, split, tokeniser.settings(), text.digest())
        if not self._map(cache.folder):
            _write(cache, tokeniser.run(opened.rows, text, f"{name}, {self._unit}"))
            if not self._map(cache.folder):
                raise InputError(f"{name} has no rows. Check data_path.")

    def __len__(self) -> int:
        return len(self.records)

    def place(self, index: int) -> str:
        return f"{self.name}, {self._unit} {self.records['number'][index]}"

    def sequences(self, index: int) -> list[list[int]]:
        tokens = self._tokens[self._starts[index] : self._starts[index + 1]].tolist()
        cut = self.records["lengths"][index, 0]
        return [each for each in (tokens[:cut], tokens[cut:]) if each]

    def _map(self, folder: Path) -> bool:
        """False if a file is missing or cut short."""
        try:
            self.records: NDArray[Any] = np.fromfile(folder / "records", RECORD)
            self._tokens = np.memmap(folder / "tokens", np.int32, "r")
            rows, self.largest_id = map(int, self._tokens[:_HEADER])
        except (FileNotFoundError, ValueError):
            return False
        sizes = self.records["lengths"].sum(1, np.int64)
        self._starts = np.cumsum(np.concatenate([[_HEADER], sizes]))
        return 0 < rows == len(self) and self._starts[-1] == len(self._tokens)


def _write(cache: Cache, batches: Iterator[Tokenised]) -> None:
    rows = largest = 0
    with cache.writing("records") as records, cache.writing("tokens") as tokens:
        tokens.write(np.zeros(_HEADER, np.int32).tobytes())
        for batch in batches:
            records.write(batch.records.tobytes())
            tokens.write(batch.tokens.tobytes())
            rows += len(batch.records)
            largest = int(np.maximum(batch.tokens, ~batch.tokens).max(initial=largest))
        tokens.seek(0)
        tokens.write(np.array([rows, largest], np.int32).tobytes())
