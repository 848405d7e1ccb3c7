"""Samestep's side of the moe workload."""

from functools import partial
from typing import Any

import numpy as np
import torch
from harness import native
from harness.protocol import serve
from harness.race import BF16_TOLERANCE, Variant, race
from tasks import moe
from tasks.moe_layer import Layer

FP8_TOLERANCE = 0.15  # Weights and activations keep 4 bits, which comes to about 0.07.


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().numpy()


def main(source: str, weights: str, roofline: bool = False) -> dict[str, Any]:
    layer = Layer.load(source)
    experts = native.kernels.Experts(*map(as_array, layer[:3]), moe.TOP_K, weights)
    trials = partial(
        layer.trials,
        convert=as_array,
        forward=experts.forward,
        forward_backward=experts.forward_backward,
    )
    trains = weights == "bfloat16"
    variant = Variant([*moe.FORWARD, moe.BACKWARD] if trains else moe.FORWARD, trials)
    tolerance = BF16_TOLERANCE if trains else FP8_TOLERANCE
    result = race({weights: variant}, moe.SECONDS, tolerance=tolerance)
    return result | ({"limits": native.limits()} if roofline else {})


if __name__ == "__main__":
    serve(main)
