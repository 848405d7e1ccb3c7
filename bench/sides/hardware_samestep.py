"""What each of two local ranks sustains on one core, as cluster.hardware states it."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from harness.native import kernels
from harness.protocol import serve

_ROWS, _OUTPUTS, _INPUTS = 1024, 1536, 512
_MESSAGE_BYTES = 8 << 20
_DECODE_ROWS, _LAYERS = 32, 50


def seconds_of(call: Callable[[], Any], repeats: int) -> float:
    times = []
    dist.barrier()
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return median(times)


def seconds_added_by(call: Callable[[], Any], work: Callable[[], Any]) -> float:
    """Between layers a call also wakes threads, refills caches and waits for the slower rank."""

    def layers(after_each: Callable[[], Any]) -> None:
        for _ in range(_LAYERS):
            work()
            after_each()

    with_calls = seconds_of(lambda: layers(call), 21)
    return (with_calls - seconds_of(lambda: layers(lambda: None), 21)) / _LAYERS


def main(rank: int, meeting: str) -> dict[str, float]:
    dist.init_process_group("gloo", Path(meeting).as_uri(), world_size=2, rank=rank)
    shapes = (_OUTPUTS, _INPUTS), (_ROWS, _INPUTS), (_ROWS, _OUTPUTS)
    weight, x, dy = (np.random.default_rng(0).standard_normal(each, np.float32) for each in shapes)
    layer = kernels.Linear(weight, "bfloat16")
    product = seconds_of(lambda: layer.forward_backward(x, dy), 21)
    dist.barrier()
    bandwidth = kernels.memory_bandwidth()

    def exchange(size: int) -> Callable[[], Any]:
        sent, received = torch.zeros(2, 2 * size, dtype=torch.uint8)
        return lambda: dist.all_to_all_single(received, sent)

    figures = {
        "tflops": 6 * _ROWS * _OUTPUTS * _INPUTS / product / 1e12,
        "memory_gb_s": bandwidth / 1e9,
        "link_gb_s": _MESSAGE_BYTES / seconds_of(exchange(_MESSAGE_BYTES), 21) / 1e9,
        "call_us": seconds_added_by(exchange(4), lambda: layer.forward(x[:_DECODE_ROWS])) * 1e6,
    }
    dist.destroy_process_group()
    return figures


if __name__ == "__main__":
    serve(main)
