"""Cuts texts or rows into batches that take bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from samestep._errors import InputError

_Item = TypeVar("_Item")


def batched(
    items: Iterable[_Item], size_of: Callable[[_Item], int], most_items: int, most_size: int
) -> Iterator[list[_Item]]:
    """If `items` fails, those before the failure come first. The last batch may be empty."""
    batch, size = [], 0
    try:
        for item in items:
            batch.append(item)
            size += size_of(item)
            if len(batch) == most_items or size >= most_size:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch
        raise
    yield batch
