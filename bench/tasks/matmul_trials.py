"""The operands that both sides of the matmul workload multiply."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from harness.race import Trial
from tasks import matmul

# Decoding meets each weight once a token, so with few rows the weights have to come from memory.
_UNCACHED_BYTES = 256 * 2**20
_FEW_ROWS = 128
_CHECKED_ROWS = 16


def trials(
    make_linear: Callable[[torch.Tensor], Any],
    convert: Callable[[torch.Tensor], Any],
    cases: Sequence[str],
) -> Iterator[Trial]:
    """`make_linear` copies a weight into something with `forward` and `forward_backward`."""
    for (outputs, inputs), same_shape in groupby(cases, lambda case: matmul.sizes(case)[:2]):
        weight = _random(0, outputs, inputs)
        linears = [make_linear(weight) for _ in range(1 + _UNCACHED_BYTES // (2 * weight.numel()))]
        for case in same_shape:
            rows = matmul.sizes(case)[2]
            x = _random(1, rows, inputs)
            if case.endswith("+backward"):
                dy = _random(2, _CHECKED_ROWS, outputs)
                operands = convert(x), convert(dy.repeat(rows // _CHECKED_ROWS, 1))
                yield Trial([partial(linears[0].forward_backward, *operands)], dy @ weight)
            else:
                used, operand = linears if rows <= _FEW_ROWS else linears[:1], convert(x)
                calls = [partial(linear.forward, operand) for linear in used]
                yield Trial(calls, x[:_CHECKED_ROWS] @ weight.T)


def _random(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
