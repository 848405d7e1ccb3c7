"""Draws the manual's chart: chart.py BENCH_JSON OUTPUT_SVG. Needs matplotlib."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure


def speedups(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for workload in ("step", "step-moe", "rollout"):
        yield f"{workload}, over {record[workload]['peer']}", record[workload]["speedup"]
    for peer in ("transformers", "vLLM"):
        if ratios := record["moe"]["speedups"].get(f"Samestep over {peer}"):
            yield f"moe forward, over {peer}", ratios["forward_geometric_mean"]
    training = record["moe"]["speedups"]["Samestep over transformers"]["cases"]["1024+backward"]
    yield "moe with backward, over transformers", training
    products = record["matmul"]["speedups"]["Samestep over ATen"]
    yield "matmul forward, over ATen", products["forward_geometric_mean"]


def main(source: str, output: str) -> None:
    record = json.loads(Path(source).read_text())
    labels, ratios = zip(*speedups(record), strict=True)
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, ratios, color="#3b6ea5"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    machine = record["step"]["machine"]
    axes.set_xlabel(f"Times as fast, on {machine['cores']} cores of {machine['cpu']}")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samestep"}):
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
