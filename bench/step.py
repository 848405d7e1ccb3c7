"""Times one whole GRPO step in Samestep and in TRL, in turns, each in a fresh process."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import workload

HERE = Path(__file__).parent
Result = dict[str, float]


def run_side(python: str, script: str, *settings: str) -> Result:
    with tempfile.NamedTemporaryFile() as file:
        command = [python, str(HERE / script), file.name, *settings]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{script} could not run:\n{done.stderr[-3000:]}")
        result: Result = json.load(file)
    check_work(script, result)
    print(f"  {' '.join([script, *settings])}: {result['seconds']:.1f} s", flush=True)
    return result


def check_work(script: str, result: Result) -> None:
    samples = workload.PROMPTS * workload.SAMPLES
    wanted = {
        "steps": workload.STEPS,
        "tokens": samples * (workload.PROMPT_TOKENS + workload.SAMPLE_TOKENS),
        "trained_tokens": samples * workload.SAMPLE_TOKENS,
    }
    if any(result[name] != value for name, value in wanted.items()) or not result["grad_norm"] > 0:
        sys.exit(f"{script} did other work than {wanted} with a gradient: {result}")


def trl_candidates() -> list[tuple[str, str]]:
    """Its dtype and micro-batch. Without BF16 instructions, BF16 is several times slower."""
    cpuinfo = Path("/proc/cpuinfo")
    has_bf16 = not cpuinfo.exists() or re.search(r"bf16", cpuinfo.read_text())
    dtypes = ["float32", "bfloat16"] if has_bf16 else ["float32"]
    return [(dtype, micro_batch) for dtype in dtypes for micro_batch in ("16", "4")]


def summarise(results: list[Result]) -> Result:
    seconds = [result["seconds"] for result in results]
    names = ("seconds", "sampling_seconds", "peak_bytes")
    medians = {name: median(result[name] for result in results) for name in names}
    return medians | {"fastest": min(seconds), "slowest": max(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="of an environment with peers.txt")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    arguments = parser.parse_args()

    def trl(settings: tuple[str, str]) -> Result:
        return run_side(arguments.peer_python, "step_trl.py", *settings)

    print("Finding TRL's best settings")
    best = min(trl_candidates(), key=lambda settings: trl(settings)["seconds"])
    print("Measuring")
    pairs = [
        (run_side(sys.executable, "step_samestep.py"), trl(best)) for _ in range(arguments.repeats)
    ]
    ours, theirs = (summarise(list(side)) for side in zip(*pairs, strict=True))
    speedup, memory = theirs["seconds"] / ours["seconds"], ours["peak_bytes"] / theirs["peak_bytes"]

    print(f"\n{'step':<32}{'seconds':>8}{'range':>14}{'sampling':>10}{'peak GB':>9}")
    for name, side in (("Samestep", ours), (f"TRL ({best[0]}, micro-batch {best[1]})", theirs)):
        spread = f"{side['fastest']:.1f}-{side['slowest']:.1f}"
        print(f"{name:<32}{side['seconds']:>8.1f}{spread:>14}", end="")
        print(f"{side['sampling_seconds']:>10.1f}{side['peak_bytes'] / 1e9:>9.2f}")
    print(f"Samestep is {speedup:.2f}x as fast, in {memory:.2f}x the memory.")
    figures = {"samestep": ours, "trl": theirs, "trl_settings": best, "speedup": speedup}
    arguments.json.write_text(json.dumps({"step": figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
