"""Samestep's kernels, through the module that `make bench` builds."""

import sys
from importlib import import_module

import torch  # noqa: F401  The module links to its libraries.
from harness.machine import BUILD

sys.path.append(str(BUILD))
kernels = import_module("_bench")


def limits() -> dict[str, float]:
    return {
        "peak_flops": kernels.peak_flops(),
        "fma_peak_flops": kernels.fma_peak_flops(),
        "bandwidth": kernels.memory_bandwidth(),
    }
