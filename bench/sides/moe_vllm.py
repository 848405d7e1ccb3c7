"""vLLM's side of the moe workload: each of its CPU kernels for BF16 experts, forward only."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from harness.protocol import serve
from harness.race import Trial, Variant, race
from tasks import moe
from tasks.moe_layer import Layer
from vllm import _custom_ops as ops

# Fills its first argument, from the inputs, the routing weights and the experts' ids.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], Any]


def grouped(layer: Layer) -> Kernel:
    """What vLLM itself picks without zentorch."""
    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"
    packed = [ops.cpu_prepack_moe_weight(weight, isa) for weight in (layer.gate_up, layer.down)]
    return lambda y, x, *routes: ops.cpu_fused_moe(y, x, *packed, None, None, *routes, "silu", isa)


def sglang(layer: Layer) -> Kernel:
    """vLLM keeps this one for quantised experts, but it takes BF16 too."""
    packed = [torch.ops._C.convert_weight_packed(w) for w in (layer.gate_up, layer.down)]
    unquantised = (ops.CPUQuantMethod.UNQUANT, *[None] * 5)
    return lambda y, x, *routes: ops.fused_experts_cpu(y, x, *packed, *routes, *unquantised)


def zentorch(layer: Layer) -> Kernel:
    import_module("zentorch")
    kernel, weights = torch.ops.zentorch.zentorch_fused_moe, (layer.gate_up, layer.down, None, None)
    return lambda y, x, *routes: kernel(y, x, *weights, *routes, False, "silu")


def available() -> list[Callable[[Layer], Kernel]]:
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    has_zentorch = has_bf16 and find_spec("zentorch") is not None
    return [grouped] + [sglang] * has_bf16 + [zentorch] * has_zentorch


def trials(layer: Layer, make: Callable[[Layer], Kernel], cases: Sequence[str]) -> Iterator[Trial]:
    kernel = make(layer)

    @torch.inference_mode()
    def forward(x: torch.Tensor) -> torch.Tensor:
        logits, ids = torch.nn.functional.linear(x, layer.router).topk(moe.TOP_K, sorted=False)
        y = torch.empty_like(x)
        kernel(y, x, logits.softmax(-1, dtype=torch.float32), ids.int())
        return y

    return layer.trials(cases, torch.clone, forward)


def main(source: str, chosen: dict[str, str] | None = None) -> dict[str, Any]:
    layer = Layer.load(source)
    variants = {
        make.__name__: Variant(moe.FORWARD, partial(trials, layer, make)) for make in available()
    }
    return race(variants, moe.SECONDS, chosen)


if __name__ == "__main__":
    serve(main)
