"""The matmul workload's cases, named like "960x576 16": outputs, inputs and rows."""

import re

SHAPES = ("960x576", "576x576", "3072x576", "576x1536", "49152x576")  # SmolLM2-135M's.
ROWS = ("1", "16", "128", "2048", "2048+backward")
CASES = [f"{shape} {rows}" for shape in SHAPES for rows in ROWS]
SECONDS = 0.2  # For each case.


def sizes(case: str) -> tuple[int, int, int]:
    outputs, inputs, rows = map(int, re.findall(r"\d+", case))
    return outputs, inputs, rows
