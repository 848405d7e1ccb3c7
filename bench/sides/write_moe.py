"""Writes the moe workload's layer and inputs, its outputs in plain FP32, and a config.json."""

from pathlib import Path
from typing import Any

import torch
from harness.protocol import serve
from tasks import moe
from tasks.moe_layer import Layer
from torch.nn.functional import silu
from transformers import AutoConfig

BATCH = moe.TOKENS[-1]


def random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape).mul_(scale).bfloat16()


def clear_inputs(router: torch.Tensor, count: int) -> torch.Tensor:
    """Rows whose choice of experts survives a rounding of the router's logits to BF16."""
    x = random(2 * count, moe.HIDDEN)
    logits = (x.float() @ router.float().T).topk(moe.TOP_K + 1).values
    return x[logits[:, -2] - logits[:, -1] > 0.02][:count].clone()


def reference(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    router, gate_up, down = (weight.float() for weight in weights)
    logits, picks = (x @ router.T).topk(moe.TOP_K)
    shares, y = logits.softmax(-1), torch.zeros_like(x)
    for expert in range(moe.EXPERTS):
        rows, slots = torch.where(picks == expert)
        gate, up = (x[rows] @ gate_up[expert].T).chunk(2, -1)
        y.index_add_(0, rows, shares[rows, slots, None] * (silu(gate) * up @ down[expert].T))
    return y


def main(folder: str, **shape: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    weights = (
        random(moe.EXPERTS, moe.HIDDEN, scale=moe.HIDDEN**-0.5),
        random(moe.EXPERTS, 2 * moe.WIDTH, moe.HIDDEN, scale=moe.HIDDEN**-0.5),
        random(moe.EXPERTS, moe.HIDDEN, moe.WIDTH, scale=moe.WIDTH**-0.5),
    )
    x, dy = clear_inputs(weights[0], 4 * BATCH), random(BATCH, moe.HIDDEN)
    first = x[:BATCH].float().requires_grad_()
    y = reference(first, *weights)
    y.backward(dy.float())
    layer = Layer(*weights, x, dy, y.detach(), first.grad)
    torch.save(layer._asdict(), Path(folder) / "layer.pt")
    AutoConfig.for_model(**shape, dtype="bfloat16").save_pretrained(folder)
    return {}


if __name__ == "__main__":
    serve(main)
