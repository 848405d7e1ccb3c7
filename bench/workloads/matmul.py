"""The step's matrix products, against ATen and the roofline."""

from harness import kernel_figures
from harness.contest import Contest
from harness.kernel_figures import Work
from harness.side import Result, Side
from tasks import matmul


def measure(contest: Contest) -> Result:
    task = {"keep_memory": True}  # Or the page faults of each new output would be timed too.
    aten = contest.choose(Side("ATen", "matmul_aten", task=task))
    runs = contest.alternate([Side("Samestep", "matmul_samestep", task=task), *aten])
    return {
        "seconds": kernel_figures.by_case(runs),
        "speedups": {"Samestep over ATen": kernel_figures.versus(runs, "Samestep", "ATen")},
        "roofline": kernel_figures.roofline(runs, "Samestep", _work),
        "sides": kernel_figures.describe_sides(runs),
    }


def _work(case: str) -> Work:
    outputs, inputs, rows = matmul.sizes(case)
    return Work.of(case, rows * outputs * inputs, outputs * inputs)
