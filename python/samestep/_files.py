"""Reads users' text files, with any line ends and gzipped or not, and writes files safely."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from samestep._errors import InputError

MAX_ROW_SIZE = 1 << 28  # Rows that hold a program's test cases come to tens of megabytes.
_ALWAYS_EXPANDED = 1 << 28  # A gzip or Parquet file may always unpack to this many bytes.
_MAX_COMPRESSION = 250  # Or to this many times its size. Very repetitive rows reach 100.
_PIECE_CHARS = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path, limit: int) -> str:
    """Reads a whole file, and refuses one of more than `limit` characters."""
    pieces, size = [], 0
    for piece in read_pieces(path):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise InputError(f"{path} has more than {limit:,} characters. Is it the right file?")
    return "".join(pieces)


def read_pieces(path: Path) -> Iterator[str]:
    """Yields a file's lines. A very long line comes in parts, since it may be the whole file."""
    number, starts_line = 1, True
    # A strict decoder reads ahead, so its error would not tell which line holds the bad byte.
    with open_text(path, errors="surrogateescape") as file:
        while piece := file.readline(_PIECE_CHARS):
            if not piece.isascii() and _UNDECODED.search(piece):
                raise InputError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.")
            # Files that were joined end to end each keep their byte-order mark.
            yield piece.removeprefix("\ufeff") if starts_line else piece
            starts_line = piece.endswith("\n")
            number += starts_line


@contextmanager
def open_text(path: Path, errors: str) -> Iterator[TextIO]:
    """The one place that decodes users' files: UTF-8, 16 or 32, by the rule of `json.loads`."""
    with open_bytes(path) as file:
        start = file.peek(4)[:4]
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path} is a workbook or an archive. Save it as CSV or plain text.")
        if start.startswith((b"\x28\xb5\x2f\xfd", b"\xfd7z", b"BZh9")):
            raise InputError(f"{path} is compressed, and not by gzip. Unpack it first.")
        yield io.TextIOWrapper(file, json.detect_encoding(start), errors)


def join_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Joins pieces into whole lines, and refuses a line that is longer than a row may be."""
    parts, size, number = [], 0, 1
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > MAX_ROW_SIZE:
            raise InputError(
                f"{path}, line {number}: longer than {MAX_ROW_SIZE:,} characters. "
                "Write one row a line."
            )
        if piece.endswith("\n"):
            yield "".join(parts)
            parts, size, number = [], 0, number + 1
    if parts:
        yield "".join(parts)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """A failure to read, at any time while the file is open, is an InputError."""
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                yield file
                return
            with gzip.open(file) as unpacked:
                # Seeking measures the unpacked size in constant memory, before any row is parsed.
                refuse_expansion(path, unpacked.seek(_most_expanded(path) + 1))
                unpacked.seek(0)
                yield unpacked
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}.") from error


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Writes a file atomically, so that a kill leaves either the old content or the new."""
    draft = path.with_name(f"{path.name}.tmp")
    write_synced(draft, "wb", parts)
    draft.replace(path)


def write_synced(path: Path, mode: str, parts: Iterable[bytes]) -> None:
    with path.open(mode) as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def refuse_expansion(path: Path, expanded_bytes: int) -> None:
    if expanded_bytes > _most_expanded(path):
        raise InputError(
            f"{path} expands to more than {_MAX_COMPRESSION} times its size. "
            "If that is right, save it without compression."
        )


def _most_expanded(path: Path) -> int:
    return max(_ALWAYS_EXPANDED, _MAX_COMPRESSION * path.stat().st_size)
