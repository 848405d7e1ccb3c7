"""Tables for workloads in which each side times many cases of one kernel."""

from collections.abc import Callable
from statistics import geometric_mean, median
from typing import NamedTuple

from harness.contest import Runs
from harness.figures import print_table, show, spread
from harness.side import Result

Cases = dict[str, Result]  # By case, then by side: the spread of seconds.


class Work(NamedTuple):
    flops: float
    weight_bytes: float

    @staticmethod
    def of(case: str, multiplications: float, weights: float) -> "Work":
        """From the counts of a forward pass over BF16 weights. Backward adds two products."""
        return Work(2 * multiplications * (1 if is_forward(case) else 3), 2 * weights)


def is_forward(case: str) -> bool:
    return not case.endswith("+backward")


def by_case(runs: Runs) -> Cases:
    cases: Cases = {}
    for side, results in runs.items():
        for case in results[0]["cases"]:
            cases.setdefault(case, {})[side] = spread(result["cases"][case] for result in results)
    return cases


def describe_sides(runs: Runs) -> Result:
    sides = {
        side: {
            "peak_bytes": spread(result["peak_bytes"] for result in results),
            "largest_error": max(result["error"] for result in results),
        }
        for side, results in runs.items()
    }
    rows = [
        [side, show(figures["peak_bytes"], 1e9), f"{figures['largest_error']:.4f}"]
        for side, figures in sides.items()
    ]
    print_table(["", "peak GB", "relative error"], rows)
    return sides


def versus(runs: Runs, ours: str, other: str) -> Result:
    """Prints and returns how many times as fast `ours` is, if both ran."""
    if ours not in runs or other not in runs:
        return {}
    shared = {case: sides for case, sides in by_case(runs).items() if {ours, other} <= set(sides)}
    speedups = {case: s[other]["median"] / s[ours]["median"] for case, s in shared.items()}
    chosen = runs[other][0]["chosen"]
    rows = [
        [case, show(s[ours], 1e-3), show(s[other], 1e-3), chosen[case], f"{speedups[case]:.2f}x"]
        for case, s in shared.items()
    ]
    print_table(["ms", ours, other, "as", "speed-up"], rows)
    mean = geometric_mean(ratio for case, ratio in speedups.items() if is_forward(case))
    print(f"Forward, {ours} is {mean:.2f}x as fast as {other} (geometric mean).")
    return {"cases": speedups, "forward_geometric_mean": mean}


def roofline(runs: Runs, side: str, work: Callable[[str], Work]) -> Result:
    """Prints and returns the least possible time as a share of the side's, for each case."""
    limits = {
        name: median(result["limits"][name] for result in runs[side])
        for name in ("peak_flops", "fma_peak_flops", "bandwidth")
    }
    # A shared machine's bandwidth comes and goes. What a kernel has reached is possible too.
    reached = (work(case)[1] / s[side]["median"] for case, s in by_case(runs).items())
    limits["bandwidth"] = max(limits["bandwidth"], *reached)
    peaks = {"share": max(limits["peak_flops"], limits["fma_peak_flops"])}
    peaks["fma_share"] = limits["fma_peak_flops"]
    figures, rows = {}, []
    for case, sides in by_case(runs).items():
        (flops, size), seconds = work(case), sides[side]["median"]
        shares = {
            name: max(flops / peak, size / limits["bandwidth"]) / seconds
            for name, peak in peaks.items()
        }
        rates = [f"{amount / seconds / 1e9:.1f}" for amount in (flops, size)]
        rows.append([case, *rates, *(f"{share:.0%}" for share in shares.values())])
        figures[case] = shares
    print_table([side, "GFLOP/s", "GB/s", "of the roofline", "of that of FP32 FMA"], rows)
    peak, fma, bandwidth = (value / 1e9 for value in limits.values())
    print(f"Peaks: {peak:.0f} GFLOP/s in BF16, {fma:.0f} in FP32 FMA, and {bandwidth:.1f} GB/s.")
    return limits | {"cases": figures}
