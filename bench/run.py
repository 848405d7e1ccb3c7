"""Measures Samestep beside its peers. The sides take turns, each time in a fresh process."""

import argparse
import sys
from functools import partial
from pathlib import Path

from harness import machine, record
from harness.contest import Contest
from workloads import (
    dispatch,
    long,
    matmul,
    memory,
    moe,
    ranks,
    rollout,
    scale,
    step,
    step_time,
    supervised,
    window,
)

WORKLOADS = {
    "step": step.dense,
    "step-moe": step.sparse,
    "step-long": step.long,
    "step-lora": step.lora,
    "step-loss": step.python_loss,
    "step-qwen3.5": partial(step.of_shape, step.QWEN3_5_MODEL),
    "step-gemma3": partial(step.of_shape, step.GEMMA3_MODEL),
    "sft": partial(supervised.measure, "sft"),
    "dpo": partial(supervised.measure, "dpo"),
    "rollout": rollout.measure,
    "moe": moe.measure,
    "matmul": matmul.measure,
    "scale": scale.measure,
    "long": long.measure,
    "window": window.measure,
    "dispatch": dispatch.measure,
    "dispatch-step": ranks.dispatchers,
    "dispatch-link": ranks.dispatchers_across_link,
    "shards": ranks.shards,
    "lag": ranks.lag,
    "memory": memory.measure,
    "step-time": step_time.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, default=machine.BUILD / "bench.json")
    parser.add_argument(
        "--reuse-settings",
        action="store_true",
        help="give the peers the settings that the JSON file holds for this CPU, without a search",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(WORKLOADS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    failed = []
    for name in arguments.workloads or WORKLOADS:
        print(f"\n== {name}, on {machine.cores()} cores of {machine.cpu_name()}", flush=True)
        known = record.settings(arguments.json, name) if arguments.reuse_settings else {}
        contest = Contest(arguments.repeats, known)
        figures = contest.hold(WORKLOADS[name])
        if figures is not None:  # Otherwise the earlier figures stay.
            record.save(arguments.json, name, figures, contest)
        if figures is None or any(side.startswith("Samestep") for side in contest.failures):
            failed.append(name)
    if failed:
        sys.exit(f"Samestep's own side failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
