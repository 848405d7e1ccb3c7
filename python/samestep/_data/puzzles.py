"""Rows for the sliding puzzle, whose environment makes each board from a row's seed."""

import numpy as np

from samestep._data.rows import NumberedRows


def puzzle_rows(count: int, seed: int, stream: int) -> NumberedRows:
    """Each stream has its own range of seeds, which more rows only extend."""
    first = int(np.random.default_rng(seed).integers(1 << 52)) + (stream << 32)
    for index in range(count):
        yield index + 1, {"input": "Solve the sliding puzzle.", "seed": first + index}
