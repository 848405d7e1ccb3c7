"""What the benchmarks run on, and where they keep their files."""

import os
import platform
import re
from pathlib import Path

BENCH = Path(__file__).resolve().parent.parent
BUILD = BENCH.parent / "build"
CACHE = BUILD / "bench-cache"


def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def cpu_name() -> str:
    """With the family and model, because virtual machines often give no more than a brand."""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", _cpuinfo(), re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def may_have_bf16() -> bool:
    """Without instructions for it BF16 is emulated, and too slow to be worth a try."""
    return "bf16" in _cpuinfo() or not _cpuinfo()


def torch_dtypes() -> list[str]:
    """Those worth a try, the likeliest to win first."""
    return ["bfloat16", "float32"] if may_have_bf16() else ["float32"]
