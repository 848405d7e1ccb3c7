"""The cores that this process may use."""

import os


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Sees what Slurm or a container allows.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
