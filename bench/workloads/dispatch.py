"""HybridEP against AllToAll, between two network namespaces, on a slow link and a fast one."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from typing import Any

from harness import figures, machine
from harness.contest import Contest
from harness.process import CannotRun
from harness.side import Result, Side
from tasks import dispatch

RATES = {"100 Mbit/s": "100mbit", "unlimited": None}
_HEADER_ALLOWANCE = 1.1  # The interface counts TCP's headers and acknowledgements too.


def measure(contest: Contest) -> Result:
    results = {link: _over_link(rate, contest.repeats) for link, rate in RATES.items()}
    rows = []
    for link, cases in results.items():
        for case, sides in cases.items():
            base = sides["AllToAll"]
            for name, own in sides.items():
                speedup = base["seconds"]["median"] / own["seconds"]["median"]
                row = [f"{link}, {case}, {name}", figures.show(own["seconds"]), f"{speedup:.2f}x"]
                row += [str(own["rows"]), f"{base['rows'] / own['rows']:.2f}x"]
                row += [f"{own['bytes'] / 1e6:.2f}", f"{base['bytes'] / own['bytes']:.2f}x"]
                rows.append([*row, f"{own['link_bytes'] / own['bytes']:.3f}x"])
    header = ["", "seconds", "faster", "rows across", "fewer", "MB across", "fewer", "veth counted"]
    figures.print_table(header, rows)
    return {"links": results}


def across_link(side: Side, rate: str | None) -> list[Result]:
    """Runs a side as each of four ranks, on two hosts that a link of this rate joins."""
    sys.path.append(str(machine.BENCH.parent / "tests/python"))
    try:
        with import_module("hosts").two_hosts() as hosts:
            for host in hosts if rate else ():
                shaper = "tbf", "rate", rate, "burst", "128kb", "latency", "500ms"
                host.run("tc", "qdisc", "add", "dev", dispatch.LINK, "root", *shaper)
            with ThreadPoolExecutor(dispatch.RANKS) as threads:
                ranks = [_as_rank(side, rank, hosts) for rank in range(dispatch.RANKS)]
                return list(threads.map(Side.run, ranks))
    except OSError as error:
        raise CannotRun(str(error)) from error


def _over_link(rate: str | None, repeats: int) -> Result:
    ranks = across_link(Side("Dispatch", "dispatch_samestep", task={"repeats": repeats}), rate)
    return {
        case: {name: _combine([rank["cases"][case][name] for rank in ranks]) for name in sides}
        for case, sides in ranks[0]["cases"].items()
    }


def _as_rank(side: Side, rank: int, hosts: Any) -> Side:
    variables = {
        "RANK": rank,
        "WORLD_SIZE": dispatch.RANKS,
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": 29500,
        "GLOO_SOCKET_IFNAME": dispatch.LINK,
        "OMP_NUM_THREADS": max(1, machine.cores() // dispatch.RANKS),
    }
    return replace(
        side,
        variables={name: str(value) for name, value in variables.items()},
        launcher=hosts[rank // dispatch.RANKS_PER_DOMAIN].command(),
    )


def _combine(ranks: list[list[Result]]) -> Result:
    """Traffic is the same in every repeat. Ranks of one host read the same interface."""
    total = {name: sum(runs[-1][name] for runs in ranks) for name in ("rows", "bytes")}
    link = sum(runs[-1]["link_bytes"] for runs in ranks[:: dispatch.RANKS_PER_DOMAIN])
    if not total["bytes"] <= link <= _HEADER_ALLOWANCE * total["bytes"]:
        raise CannotRun(f"it counted {total['bytes']} bytes across domains, and the link {link}")
    seconds = figures.spread(run["seconds"] for run in ranks[0])
    return {"seconds": seconds, "link_bytes": link, **total}
