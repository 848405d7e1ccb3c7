"""The step time that `samestep plan` predicts, against the one that training then takes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory

from harness import figures
from harness.contest import Contest
from harness.side import Result, Side
from workloads.memory import NARROW, SPARSE, Case, side_of

TOLERANCE = 0.25

_ONE_CORE = {"OMP_NUM_THREADS": "1"}
# The predicted phases that each measured one covers.
_PHASES = {
    "sampling": ["sampling"],
    "logprobs": ["logprobs"],
    "training": ["training", "update"],
    "refit": ["refit"],
}
_PARTS = "step", *_PHASES
_EXPERTS = "policy.expert_parallel_size=2"
_LAYOUTS = {
    "Data 2": (NARROW, ()),
    "Data 2, sharded weights": (NARROW, ("policy.shard_weights=true",)),
    "Tensor 2": (NARROW, ("policy.tensor_parallel_size=2",)),
    "Context 2": (NARROW, ("policy.context_parallel_size=2",)),
    "Pipeline 2": (NARROW, ("policy.pipeline_parallel_size=2",)),
    "Expert 2, AllToAll": (SPARSE, (_EXPERTS,)),
    "Expert 2, HybridEP": (SPARSE, (_EXPERTS, "policy.moe_dispatcher=hybridep")),
}


def measure(contest: Contest) -> Result:
    hardware = _measure_hardware()
    print("Each rank sustains", ", ".join(f"{name} {x:.3g}" for name, x in hardware.items()))
    common = [f"cluster.hardware.{name}={value}" for name, value in hardware.items()]
    common += ["cluster.gpus_per_node=2", "loss_fn.reference_policy_kl_penalty=0.01"]
    sides = [
        replace(side_of(name, Case(model, (*common, *more), 4, 128, 8, 64)), variables=_ONE_CORE)
        for name, (model, more) in _LAYOUTS.items()
    ]
    results = {name: _compare(runs) for name, runs in contest.alternate(sides).items()}
    rows = [
        [name, *("{:.2f}, {:.2f}".format(*x[part]) for part in _PARTS), f"{x['error']:+.0%}"]
        for name, x in results.items()
    ]
    figures.print_table(["predicted, measured", *_PARTS, "error"], rows)
    misses = [name for name, result in results.items() if abs(result["error"]) > TOLERANCE]
    print(f"Beyond {TOLERANCE:.0%}: {', '.join(misses) or 'none'}.")
    return {"hardware": hardware, "sides": results, "misses": misses}


def _measure_hardware() -> Result:
    variables = _ONE_CORE | {"GLOO_SOCKET_IFNAME": "lo"}
    with TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        tasks = [{"rank": rank, "meeting": f"{folder}/store"} for rank in range(2)]
        sides = [Side("Hardware", "hardware_samestep", task=x, variables=variables) for x in tasks]
        first, _ = threads.map(Side.run, sides)
    return {name: value for name, value in first.items() if name != "peak_bytes"}


def _compare(runs: list[Result]) -> Result:
    predicted = runs[0]["predicted_time"]
    measured = median(run["seconds"] for run in runs)
    phases = {
        name: (
            sum(sum(predicted["phases"][part].values()) for part in parts),
            median(run["phase_seconds"][name] for run in runs),
        )
        for name, parts in _PHASES.items()
    }
    return phases | {
        "step": (predicted["seconds"], measured),
        "error": predicted["seconds"] / measured - 1,
    }
