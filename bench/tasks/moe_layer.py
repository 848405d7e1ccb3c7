"""The weights and inputs that every side of the moe workload reads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness.race import Trial
from tasks import moe


class Layer(NamedTuple):
    """The weights and inputs are BF16, so that no side has to round them."""

    router: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    x: torch.Tensor  # Several of the largest batches.
    dy: torch.Tensor  # This and the rest are for the first of those.
    y: torch.Tensor
    dx: torch.Tensor

    @staticmethod
    def load(folder: str) -> "Layer":
        return Layer(**torch.load(Path(folder) / "layer.pt"))

    def trials(
        self,
        cases: Sequence[str],
        convert: Callable[[torch.Tensor], Any],
        forward: Callable[[Any], Any],
        forward_backward: Callable[[Any, Any], Any] | None = None,
    ) -> Iterator[Trial]:
        for case in cases:
            batches = [convert(batch) for batch in self.x.split(moe.tokens(case))]
            if case == moe.BACKWARD:
                dy = convert(self.dy)
                yield Trial([partial(forward_backward, x, dy) for x in batches], self.dx)
            else:
                yield Trial([partial(forward, x) for x in batches], self.y[: moe.tokens(case)])
