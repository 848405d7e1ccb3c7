"""Keeps what was worked out from a dataset on disk, under a digest of all that went into it."""

import functools
import hashlib
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from samestep._core.terminal import print_notice
from samestep._errors import InputError


class Cache:
    """One dataset's folder. Runs that fill it at once write the same bytes."""

    def __init__(self, name: str, files: tuple[Path, ...], *settings: Any) -> None:
        from huggingface_hub import constants  # It reads variables that a recipe may set.

        self._name = name
        if not files or not all(map(Path.is_file, files)):  # Rows in memory, or from a pipe.
            self.key = secrets.token_hex(16)
            self._use_temporary_folder()
            return
        self.key = digest_of(_digest_of_files(files), settings, _digest_of_code(), os.getuid())
        self.folder = Path(constants.HF_ASSETS_CACHE, "samestep", self.key)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            # Teams share a cache, and rows are unpickled from it.
            if self.folder.lstat().st_uid != os.getuid():
                raise PermissionError(f"{self.folder} belongs to another user")
        except OSError as error:  # A cluster's home is often read-only.
            print_notice(f"{name} will not be cached: {error}. Set HF_ASSETS_CACHE to a folder.")
            self._use_temporary_folder()

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """The file appears whole, or not at all."""
        with self._blamed(), TemporaryDirectory(dir=self.folder) as staging:
            with Path(staging, name).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            Path(staging, name).replace(self.folder / name)

    def arrays(
        self, name: str, count: int, compute: Callable[[], tuple[NDArray[Any], ...]]
    ) -> tuple[NDArray[Any], ...]:
        """So many, mapped. They are computed if one is missing or cut short."""
        paths = [self.folder / f"{name}-{index}.npy" for index in range(count)]
        with suppress(OSError, ValueError, EOFError):
            return tuple(np.load(path, "r") for path in paths)
        for path, array in zip(paths, compute(), strict=True):
            with self.writing(path.name) as file:
                np.save(file, array)
        return tuple(np.load(path, "r") for path in paths)

    def _use_temporary_folder(self) -> None:
        self.folder = Path(mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self._name} cannot be cached: {error}. "
                "Set HF_ASSETS_CACHE to a folder with room for it."
            ) from error


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _digest_of_files(files: tuple[Path, ...]) -> str:
    parts = []
    for path in files:
        with path.open("rb") as file:
            parts += [*path.suffixes[-2:], hashlib.file_digest(file, "sha256").hexdigest()]
    return digest_of(parts)


@functools.cache
def _digest_of_code() -> str:
    """A later release may read or encode a row differently."""
    package = Path(__file__).parents[1]
    paths = [*package.glob("_data/**/*.py"), *package.glob("_text/**/*.py"), package / "_files.py"]
    libraries = [*map(version, ("tokenizers", "transformers"))]
    return digest_of(libraries, [path.read_bytes() for path in sorted(paths)])
