"""Keeps a tokenised dataset on disk, under a digest of all that went into it."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
        from huggingface_hub import constants  # It reads variables that a recipe may set.

        self.name, self._unit = name, opened.unit
        key = _digest(opened.files, repr((split, tokeniser.settings(), text.digest())))
        folder = Path(constants.HF_ASSETS_CACHE, "samestep", key)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not self._map(folder):
                _write(folder, tokeniser.run(opened.rows, text, f"{name}, {self._unit}"))
                if not self._map(folder):
                    raise InputError(f"{name} has no rows. Check data_path.")
        except OSError as error:
            raise InputError(
                f"The tokens of {name} cannot be cached: {error}. "
                "Set HF_ASSETS_CACHE to a folder with room for them."
            ) from error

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


def _write(folder: Path, batches: Iterator[Tokenised]) -> None:
    """Runs that do this at once write the same bytes, and each file appears whole."""
    rows = largest = 0
    with TemporaryDirectory(dir=folder) as staged:
        paths = Path(staged, "records"), Path(staged, "tokens")
        with paths[0].open("wb") as records, paths[1].open("wb") as tokens:
            tokens.write(np.zeros(_HEADER, np.int32).tobytes())
            for batch in batches:
                records.write(batch.records.tobytes())
                tokens.write(batch.tokens.tobytes())
                rows += len(batch.records)
                largest = int(np.maximum(batch.tokens, ~batch.tokens).max(initial=largest))
            tokens.seek(0)
            tokens.write(np.array([rows, largest], np.int32).tobytes())
            for file in (records, tokens):
                file.flush()
                os.fsync(file.fileno())
        for path in paths:
            path.chmod(0o600)  # The data may be private.
            path.replace(folder / path.name)


def _digest(files: tuple[Path, ...], settings: str) -> str:
    if not files or not all(map(Path.is_file, files)):  # A pipe can be read only once.
        return secrets.token_hex(16)
    parts = [settings, _digest_of_code()]
    for path in files:
        with path.open("rb") as file:
            parts += [*path.suffixes[-2:], hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]


@cache
def _digest_of_code() -> str:
    """A later release may read or mask a row differently."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(repr([*map(version, ("tokenizers", "transformers"))]).encode())
    for path in sorted(
        path for name in ("_data", "_text") for path in package.glob(f"{name}/**/*.py")
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()
