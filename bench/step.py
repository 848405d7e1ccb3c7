"""Times one whole GRPO step in Samestep and in TRL, in turns, each in a fresh process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import workload

HERE = Path(__file__).parent
Result = dict[str, float]


class TrlSettings(NamedTuple):
    dtype: str = "float32"
    micro_batch: int = 16
    keep_memory: bool = False  # Has malloc keep what is freed, which saves page faults.

    def run(self, python: str) -> Result:
        keep = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        settings = [self.dtype, str(self.micro_batch)]
        return run_side(
            str(self), [python, "step_trl.py"], settings, keep if self.keep_memory else {}
        )


def run_side(name: str, program: list[str], settings: list[str], env: dict[str, str]) -> Result:
    with tempfile.NamedTemporaryFile() as file:
        command = [*program, file.name, *settings]
        done = subprocess.run(
            command, cwd=HERE, env=os.environ | env, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(f"{name} could not run:\n{done.stderr[-3000:]}")
        result: Result = json.load(file)
    check_work(name, result)
    print(f"  {name}: {result['seconds']:.1f} s", flush=True)
    return result


def check_work(name: str, result: Result) -> None:
    samples = workload.PROMPTS * workload.SAMPLES
    wanted = {
        "steps": workload.STEPS,
        "tokens": samples * (workload.PROMPT_TOKENS + workload.SAMPLE_TOKENS),
        "trained_tokens": samples * workload.SAMPLE_TOKENS,
    }
    if any(result[name] != value for name, value in wanted.items()) or not result["grad_norm"] > 0:
        sys.exit(f"{name} did other work than {wanted} with a gradient: {result}")


def best_trl_settings(python: str) -> TrlSettings:
    """Tries one change at a time, and keeps each that helps."""
    changes: list[dict[str, Any]] = [{"micro_batch": 4}, {"keep_memory": True}]
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists() or "bf16" in cpuinfo.read_text():  # Otherwise BF16 is emulated.
        changes.append({"dtype": "bfloat16"})
    seconds = {TrlSettings(): TrlSettings().run(python)["seconds"]}
    for change in changes:
        candidate = min(seconds, key=seconds.__getitem__)._replace(**change)
        seconds[candidate] = candidate.run(python)["seconds"]
    return min(seconds, key=seconds.__getitem__)


def summarise(results: list[Result]) -> Result:
    seconds = [result["seconds"] for result in results]
    names = ("seconds", "sampling_seconds", "peak_bytes")
    medians = {name: median(result[name] for result in results) for name in names}
    return medians | {"fastest": min(seconds), "slowest": max(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True, help="one that has peers.txt")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    arguments = parser.parse_args()

    peer = str(arguments.peer_python.absolute())
    print("Finding TRL's best settings")
    best = best_trl_settings(peer)
    print(f"Measuring, with {best}")
    pairs = [
        (run_side("Samestep", [sys.executable, "step_samestep.py"], [], {}), best.run(peer))
        for _ in range(arguments.repeats)
    ]
    ours, theirs = (summarise(list(side)) for side in zip(*pairs, strict=True))
    speedup, memory = theirs["seconds"] / ours["seconds"], ours["peak_bytes"] / theirs["peak_bytes"]

    print(f"\n{'step':<10}{'seconds':>8}{'range':>14}{'sampling':>10}{'peak GB':>9}")
    for name, side in (("Samestep", ours), ("TRL", theirs)):
        spread = f"{side['fastest']:.1f}-{side['slowest']:.1f}"
        print(f"{name:<10}{side['seconds']:>8.1f}{spread:>14}", end="")
        print(f"{side['sampling_seconds']:>10.1f}{side['peak_bytes'] / 1e9:>9.2f}")
    print(f"Samestep is {speedup:.2f}x as fast, in {memory:.2f}x the memory.")
    figures = {"samestep": ours, "trl": theirs, "trl_settings": best._asdict(), "speedup": speedup}
    arguments.json.write_text(json.dumps({"step": figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
