"""The check on nvcc's output must be able to fail."""

from itertools import chain

import pytest
from cuda_report import TENSOR_KERNELS, add_instructions, find_faults, read_usage

TENSOR_CORES = {
    "sm_80": "HMMA.16816.F32.BF16 R4, R8, R12, R4",
    "sm_90a": "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR20], R24",
}


def compiled(name, architecture, spilled=0, instruction=None, remark=""):
    mangled = f"_ZN8samestep{len(name)}{name}Ev"
    log = f"""{remark}
ptxas info    : Compiling entry function '{mangled}' for '{architecture}'
ptxas info    : Function properties for {mangled}
    0 bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads
ptxas info    : Used 128 registers, used 1 barriers
"""
    code = f"  /*0010*/  {instruction or TENSOR_CORES[architecture]} ;\n"
    return log, f"\tcode for {architecture}\n\t\tFunction : {mangled}\n{code}"


def faults(changed=None, **change):
    """Every kernel for two architectures, of which one is `changed`."""
    keys = [(name, card) for name in chain(*TENSOR_KERNELS.values()) for card in TENSOR_CORES]
    outputs = [
        compiled(
            **{"name": name, "architecture": card} | (change if (name, card) == changed else {})
        )
        for name, card in keys
    ]
    log, disassembly = ("".join(parts) for parts in zip(*outputs, strict=True))
    kernels = read_usage(log)
    add_instructions(kernels, disassembly)
    return find_faults(kernels, log)


def test_sound_kernels_pass():
    assert faults() == []


def test_hoppers_own_kernels_may_be_empty_only_elsewhere():
    assert faults(("tma_product_kernel", "sm_80"), instruction="EXIT") == []
    assert faults(("tma_product_kernel", "sm_90a"), instruction="EXIT")


@pytest.mark.parametrize(
    ("card", "change", "words"),
    [
        ("sm_80", {"spilled": 40}, "spills 40 bytes on sm_80"),
        ("sm_80", {"instruction": "HFMA2.MMA R1, -RZ, RZ, 0, 0"}, "no tensor-core instruction"),
        ("sm_90a", {"instruction": TENSOR_CORES["sm_80"]}, "no warpgroup instruction"),
        ("sm_80", {"name": "fp32_product_kernel"}, "was not compiled for sm_80"),
        ("sm_90a", {"remark": "Potential Performance Loss: wgmma is serialized"}, "serialized"),
    ],
)
def test_each_fault_is_found(card, change, words):
    [fault] = faults(("product_kernel", card), **change)
    assert words in fault
