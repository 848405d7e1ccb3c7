"""Reports what nvcc made of the kernels in a folder, and fails on what would make them slow.

The folder holds each file's object and, beside it, the log of `nvcc --resource-usage`.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

# The objects whose kernels must use tensor cores, and those kernels.
TENSOR_KERNELS = {
    "product.o": ["product_kernel"],
    "product_tma.o": ["tma_product_kernel"],
    "product_gradients.o": ["input_gradient_kernel", "weight_gradient_kernel"],
    "attention.o": ["attention_kernel"],
    "attention_backward.o": ["query_gradient_kernel", "key_gradient_kernel"],
}
HOPPER = "sm_90a"
ONLY_ON_HOPPER = re.compile("tma_product|WarpgroupProducts")  # Elsewhere these are empty.


@dataclass
class Kernel:
    registers: int
    spilled_bytes: int
    tensor_instructions: set[str] = field(default_factory=set)


Kernels = dict[tuple[str, str], Kernel]  # By mangled name and architecture.


def read_usage(log: str) -> Kernels:
    """What a kernel's functions spill counts as its own."""
    kernels: Kernels = {}
    for entry in log.split("Compiling entry function '")[1:]:
        [registers] = re.findall(r"Used (\d+) registers", entry)
        spills = re.findall(r"(\d+) bytes spill stores", entry)
        if not spills:
            raise ValueError(f"ptxas says nothing of spills in: {entry}")
        name, _, architecture, _ = entry.split("'", 3)
        kernels[name, architecture] = Kernel(int(registers), sum(map(int, spills)))
    return kernels


def add_instructions(kernels: Kernels, disassembly: str) -> None:
    for code in disassembly.split("code for ")[1:]:
        for function in code.split("Function : ")[1:]:
            key = function.split(maxsplit=1)[0], code.split(maxsplit=1)[0]
            kernels[key].tensor_instructions.update(re.findall(r"\b([HQ]G?MMA)\.", function))


def find_tensor_faults(kernels: Kernels, wanted: str, architecture: str) -> list[str]:
    forms = {
        name: kernel.tensor_instructions
        for (name, own), kernel in kernels.items()
        if own == architecture and f"{len(wanted)}{wanted}" in name  # As names are mangled.
    }
    if not forms:
        return [f"{wanted} was not compiled for {architecture}"]
    faults = [
        f"{name} has no tensor-core instruction on {architecture}"
        for name, instructions in forms.items()
        if not instructions and (architecture == HOPPER or not ONLY_ON_HOPPER.search(name))
    ]
    uses_warpgroups = any("HGMMA" in instructions for instructions in forms.values())
    if architecture == HOPPER and not uses_warpgroups:
        faults.append(f"{wanted} has no warpgroup instruction on {architecture}")
    return faults


def find_faults(kernels: Kernels, log: str) -> list[str]:
    faults = [line for line in log.splitlines() if "Potential Performance Loss" in line]
    for (name, architecture), kernel in kernels.items():
        if kernel.spilled_bytes:
            faults.append(f"{name} spills {kernel.spilled_bytes} bytes on {architecture}")
    for architecture in sorted({architecture for _, architecture in kernels} | {HOPPER}):
        for wanted in chain(*TENSOR_KERNELS.values()):
            faults += find_tensor_faults(kernels, wanted, architecture)
    return faults


def disassemble(path: Path) -> str:
    """With the tools of NVIDIA's Python packages, or else those on PATH."""
    folders = [str(tools) for site in sys.path for tools in Path(site).glob("nvidia/cu*/bin")]
    search = os.pathsep.join([*folders, os.environ["PATH"]])
    cuobjdump = shutil.which("cuobjdump", path=search)
    if cuobjdump is None:
        sys.exit("There is no cuobjdump. Run: pip install --group disassembler")
    environment = {**os.environ, "PATH": search}  # It calls nvdisasm.
    return subprocess.check_output([cuobjdump, "-sass", path], text=True, env=environment)


def readable(text: str) -> str:
    plain = subprocess.check_output(["c++filt", "--no-params"], input=text, text=True)
    return re.sub(r"samestep::(cuda::)?|\(anonymous namespace\)::", "", plain)


def main(folder: Path) -> int:
    log = "".join(path.read_text() for path in sorted(folder.glob("*.log")))
    kernels = read_usage(log)
    for name in TENSOR_KERNELS:
        add_instructions(kernels, disassemble(folder / name))
    faults = find_faults(kernels, log)
    lines = ["card    registers  spilled  kernel"]
    for (name, architecture), kernel in kernels.items():
        instructions = " ".join(sorted(kernel.tensor_instructions))
        usage = f"{kernel.registers:9}  {kernel.spilled_bytes:7}"
        lines.append(f"{architecture:6}  {usage}  {name} {instructions}")
    lines += [*faults, f"{len(kernels)} CUDA kernels, {len(faults)} faults"]
    print(readable("\n".join(lines)))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
