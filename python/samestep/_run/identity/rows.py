"""The training rows as a checkpoint records them. Nothing here depends on tokens."""

import base64
import hashlib
import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._data import PromptSet
from samestep._data.hold_out import RowIndices

# For each dataset, the row of each of its prompts. Rows that are held out or too long have none,
# and under `repeat` the list comes several times over.
Origins = list[RowIndices]


def digest_rows(prompts: PromptSet) -> str:
    """Of every row of the training datasets, as read."""
    sources = [source for source, _ in prompts.origins()]

    def compute() -> tuple[NDArray[Any]]:
        digest = hashlib.sha256()
        for source in sources:
            for index in range(len(source)):
                digest.update(json.dumps(source.row(index), sort_keys=True, default=str).encode())
            digest.update(b"\n")
        return (np.frombuffer(digest.digest(), np.uint8),)

    keys = [source.cache.key for source in sources if source.cache]
    [digest] = sources[0].remember(1, compute, keys) if len(keys) == len(sources) else compute()
    return digest.tobytes().hex()


def pack(origins: Origins) -> list[dict[str, Any]]:
    """A bit for each row, compressed."""
    packed = []
    for rows in origins:
        counts = np.bincount(rows)
        bits = zlib.compress(np.packbits(counts > 0).tobytes())
        packed.append({"used": base64.b64encode(bits).decode(), "repeat": int(counts.max())})
    return packed


def unpack(packed: list[dict[str, Any]]) -> Origins:
    origins = []
    for dataset in packed:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(dataset["used"])), np.uint8)
        origins.append(np.tile(np.flatnonzero(np.unpackbits(bits)), dataset["repeat"]))
    return origins


def renumber(before: Origins, now: Origins) -> list[int]:
    """Each earlier prompt's number now, or -1. Empty if the prompts are the same."""
    if all(map(np.array_equal, before, now)):
        return []
    numbers, first = [], 0
    for old, new in zip(before, now, strict=True):
        places = {name: first + index for index, name in enumerate(_names(new))}
        numbers += [places.get(name, -1) for name in _names(old)]
        first += len(new)
    return numbers


def _names(rows: RowIndices) -> list[tuple[int, int]]:
    """Which row each prompt is, and which copy of it."""
    distinct = len(np.unique(rows))
    return [(row, index // distinct) for index, row in enumerate(rows.tolist())]
