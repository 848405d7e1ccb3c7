"""Samestep's side of the matmul workload."""

from functools import partial
from typing import Any

import torch
from harness import native
from harness.protocol import serve
from harness.race import Variant, race
from tasks import matmul, matmul_trials


def make_linear(weight: torch.Tensor) -> Any:
    return native.kernels.Linear(weight.numpy(), "bfloat16")


def main() -> dict[str, Any]:
    variant = Variant(matmul.CASES, partial(matmul_trials.trials, make_linear, torch.Tensor.numpy))
    return race({"bfloat16": variant}, matmul.SECONDS) | {"limits": native.limits()}


if __name__ == "__main__":
    serve(main)
