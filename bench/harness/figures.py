"""Medians with their ranges, and tables of them."""

from collections.abc import Iterable, Sequence
from statistics import median

from harness.contest import Runs
from harness.side import Result

Spread = dict[str, float]


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1]}


def show(figure: Spread, unit: float = 1) -> str:
    middle, low, high = (figure[name] / unit for name in ("median", "min", "max"))
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2 if middle >= 1 else 3
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    print()
    for name, *cells in lines:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="   ")
    print()


def compare(runs: Runs, columns: dict[str, str]) -> Result:
    """Prints and returns each side's `columns`, given as result name to heading, with ratios."""
    columns = columns | {"peak_bytes": "peak GB"}
    sides = {
        side: {name: spread(result[name] for result in results) for name in columns}
        for side, results in runs.items()
    }
    first = next(iter(sides.values()))
    rows = []
    for side, figures in sides.items():
        ratios = {name: figures[name]["median"] / first[name]["median"] for name in columns}
        row = [side]
        for name, ratio in ratios.items():
            row += [show(figures[name], 1e9 if name == "peak_bytes" else 1), f"{ratio:.2f}x"]
        rows.append(row)
        figures["over_first_side"] = ratios
    print_table(["", *(cell for title in columns.values() for cell in (title, "ratio"))], rows)
    return sides


def against_fastest(sides: Result, peers: Iterable[str]) -> Result:
    """Samestep's ratios to the fastest of `peers` that ran."""
    ratios = {peer: sides[peer]["over_first_side"] for peer in peers if peer in sides}
    if not ratios:
        return {}
    peer = min(ratios, key=lambda name: ratios[name]["seconds"])
    speedup, memory = ratios[peer]["seconds"], 1 / ratios[peer]["peak_bytes"]
    print(f"Samestep is {speedup:.2f}x as fast as {peer}, in {memory:.2f}x the memory.")
    return {"peer": peer, "speedup": speedup, "memory_ratio": memory}
