"""Which device a job runs on, and why that is not a GPU."""

import os
import subprocess
import warnings
from pathlib import Path

from samestep._core.terminal import print_notice
from samestep._errors import InputError
from samestep._ranks.gpus import find_gpu
from samestep._ranks.world import World

DEVICES = ("auto", "cpu", "cuda")
_OLDEST_CAPABILITY = (8, 0)  # The first with BF16 tensor cores.


class _Obstacle(Exception):
    """What keeps a job off the GPU, with its remedy."""


def choose_device(wanted: str, setting: str, precision: str, world: World | None = None) -> str:
    """This process's device, as torch names it. `setting` is what the user calls `wanted`.

    If `auto` leaves a GPU unused, it says why on standard error.
    """
    if wanted not in DEVICES:
        raise InputError(f"{setting} must be one of {', '.join(DEVICES)}, not {wanted!r}.")
    if wanted == "cpu":
        return "cpu"
    try:
        # Whoever names a set of kernels without naming a device means the CPU's.
        if wanted == "auto" and os.environ.get("SAMESTEP_KERNELS"):
            raise _Obstacle("SAMESTEP_KERNELS names the CPU's kernels. Unset it")
        return f"cuda:{_usable_gpu(precision, world)}"
    except _Obstacle as obstacle:
        advice = f"{obstacle}, or set {setting} to cpu."
    if wanted == "cuda":
        raise InputError(f"{setting} is cuda, but {advice}")
    if _count_gpus() > 0 or _driver_shows_gpu():
        print_notice(f"samestep: Running on the CPU although a GPU is visible, because {advice}")
    return "cpu"


def is_choice_urgent(wanted: str) -> bool:
    """Whether choosing may refuse or warn. Otherwise it can be put off, as it imports torch."""
    return wanted == "cuda" or (wanted == "auto" and _driver_shows_gpu())


def device_like(first: str, precision: str, world: World) -> str:
    """For a rank that follows rank 0, whose device is `first`."""
    if not first.startswith("cuda"):
        return first
    return choose_device("cuda", "cluster.device", precision, world)


def _usable_gpu(precision: str, world: World | None) -> int:
    if precision == "float32":
        raise _Obstacle("CUDA runs are in bfloat16 only. Set the precision to bfloat16")

    import torch

    from samestep._native import engine

    visible = _count_gpus()
    if visible == 0 and _driver_shows_gpu():
        raise _Obstacle(_explain_blind_torch())
    if not engine.has_cuda_kernels():
        raise _Obstacle(
            "this Samestep was built without CUDA. On a machine with a GPU, nvcc and a CUDA build "
            "of torch, install it again with SAMESTEP_CUDA=1"
        )
    if visible == 0:
        raise _Obstacle("torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if (gpu := find_gpu(world, visible)) is None:
        assert world
        raise _Obstacle(
            f"this host's {world.on_host} ranks need a GPU each, and torch sees {visible}. "
            "Lower cluster.gpus_per_node"
        )
    if torch.cuda.get_device_capability(gpu) < _OLDEST_CAPABILITY:
        name = torch.cuda.get_device_name(gpu)
        raise _Obstacle(f"{name} is too old. Use compute capability 8.0 or above")
    return gpu


def _count_gpus() -> int:
    import torch

    with warnings.catch_warnings(action="ignore"):  # The caller reports an old driver itself.
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _explain_blind_torch() -> str:
    import torch

    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch, "
            "and then Samestep again with SAMESTEP_CUDA=1"
        )
    cause = "it finds no device"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
    return (
        f"torch cannot start CUDA {torch.version.cuda} ({cause}). Check CUDA_VISIBLE_DEVICES, "
        "and that the NVIDIA driver is new enough for that version"
    )


def _driver_shows_gpu() -> bool:
    """Asked of the system, since a torch that cannot use a GPU does not see it either."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return False
    if any(os.access(node, os.W_OK) for node in Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:  # Under WSL, or before the driver's first use, there are no such files.
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith(b"GPU ")
