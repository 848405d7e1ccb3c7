"""ATen's side of the matmul workload."""

from functools import partial
from typing import Any

import torch
from harness import machine
from harness.protocol import serve
from harness.race import Variant, race
from tasks import matmul, matmul_trials


class Linear:
    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype, copy=True)
        self.gradient: torch.Tensor | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight)

    def forward_backward(self, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        self.forward(x)
        self.gradient = dy.T @ x
        return dy @ self.weight


def variant(dtype: torch.dtype) -> Variant:
    trials = partial(matmul_trials.trials, partial(Linear, dtype=dtype), lambda x: x.to(dtype))
    return Variant(matmul.CASES, trials)


def main(chosen: dict[str, str] | None = None) -> dict[str, Any]:
    variants = {name: variant(getattr(torch, name)) for name in machine.torch_dtypes()}
    return race(variants, matmul.SECONDS, chosen)


if __name__ == "__main__":
    serve(main)
