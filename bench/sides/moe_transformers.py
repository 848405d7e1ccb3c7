"""The side of transformers in the moe workload: each of its experts paths that runs on a CPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from harness import machine
from harness.protocol import serve
from harness.race import Trial, Variant, race
from tasks import moe
from tasks.moe_layer import Layer
from transformers import AutoConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

PATHS = {
    "grouped_mm": [*moe.FORWARD, moe.BACKWARD],
    # Its backward pass adds up a gradient the size of all experts for each one.
    "eager": moe.FORWARD,
    # It copies an expert's weights for each token that picks it: 5 GB at 128 tokens.
    "batched_mm": moe.FORWARD[:2],
}


def trials(layer: Layer, path: str, dtype: torch.dtype, cases: Sequence[str]) -> Iterator[Trial]:
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(
            AutoConfig.for_model(**moe.CONFIG, experts_implementation=path)
        )
    names = ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
    weights = {name: weight.to(dtype) for name, weight in zip(names, layer[:3], strict=True)}
    block.load_state_dict(weights, assign=True)

    @torch.inference_mode()
    def forward(x: torch.Tensor) -> torch.Tensor:
        return block(x[None])[0]

    def forward_backward(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(block(x[None])[0], [x, *block.parameters()], dy)[0]

    return layer.trials(cases, lambda x: x.to(dtype), forward, forward_backward)


def main(source: str, chosen: dict[str, str] | None = None) -> dict[str, Any]:
    layer = Layer.load(source)
    variants = {
        f"{path} {dtype}": Variant(cases, partial(trials, layer, path, getattr(torch, dtype)))
        for dtype in machine.torch_dtypes()
        for path, cases in PATHS.items()
    }
    return race(variants, moe.SECONDS, chosen)


if __name__ == "__main__":
    serve(main)
