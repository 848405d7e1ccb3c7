"""A program that takes our step under torch's profiler, which sees inside CUDA graphs too."""

from collections import defaultdict
from typing import Any
from unittest.mock import patch

import torch
from harness.protocol import serve
from sides import step_samestep
from tasks import step
from torch.profiler import ProfilerActivity, profile, schedule

from samestep._run.reporter import Reporter


def _totals(profiler: profile, device: str) -> dict[str, tuple[int, float]]:
    """Calls and seconds by name. `key_averages` would build a tree of some 10^5 events first."""
    assert profiler.profiler and profiler.profiler.kineto_results
    durations = defaultdict(list)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name == device and not event.is_user_annotation():
            durations[event.name()].append(event.duration_ns())
    return {name: (len(each), sum(each) / 1e9) for name, each in durations.items()}


def main(**task: Any) -> dict[str, Any]:
    device = "CUDA" if "cluster.device=cuda" in task["overrides"] else "CPU"
    # Tracing is already on while the first step captures graphs. Only the last step is kept.
    steps = schedule(wait=0, warmup=step.STEPS - 1, active=1, repeat=1)
    profiler = profile(activities=[getattr(ProfilerActivity, device)], schedule=steps)
    log_step = Reporter.on_step

    def on_step(reporter: Reporter, number: int, metrics: dict[str, float]) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        profiler.step()
        log_step(reporter, number, metrics)

    with patch.object(Reporter, "on_step", on_step), profiler:
        result = step_samestep.main(**task)
    return result | {"kernels": _totals(profiler, device)}


if __name__ == "__main__":
    serve(main)
