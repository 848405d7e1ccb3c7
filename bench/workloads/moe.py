"""One layer of experts, against transformers, vLLM's CPU kernels and the roofline."""

from dataclasses import replace

from harness import environments, files, kernel_figures, tiles
from harness.contest import Contest
from harness.kernel_figures import Work
from harness.side import Result, Side
from tasks import moe


def measure(contest: Contest) -> Result:
    source = files.generated("moe", **moe.CONFIG)
    task = {"source": str(source), "keep_memory": True}
    ours = Side("Samestep", "moe_samestep", task=task, settings={"weights": "bfloat16"})
    homes = {"transformers": environments.TRANSFORMERS, "vLLM": environments.VLLM}
    candidates = [Side(name, f"moe_{name.lower()}", home, task) for name, home in homes.items()]
    peers = [side for peer in candidates for side in contest.choose(peer)]
    eight_bit = [
        replace(ours, name=f"Samestep, {weights}", settings={"weights": weights})
        for weights in ("fp8_w8a8", "mxfp8")
    ]
    tiled = tiles.sides(contest, ours, source, moe.TOKENS)
    runs = contest.alternate([ours.having({"roofline": True}), *peers, *tiled, *eight_bit])
    pairs = [(ours.name, peer.name) for peer in peers] + [(tiles.TUNED, tiles.DEFAULT)]
    pairs += [(side.name, ours.name) for side in eight_bit]
    return {
        "seconds": kernel_figures.by_case(runs),
        "speedups": {f"{a} over {b}": kernel_figures.versus(runs, a, b) for a, b in pairs},
        "roofline": kernel_figures.roofline(runs, ours.name, _work),
        "sides": kernel_figures.describe_sides(runs),
    }


def _work(case: str) -> Work:
    tokens = moe.tokens(case)
    expert, router = 3 * moe.WIDTH * moe.HIDDEN, moe.EXPERTS * moe.HIDDEN
    # The mean number that a batch reads. A random router favours none.
    experts_read = moe.EXPERTS * (1 - (1 - moe.TOP_K / moe.EXPERTS) ** tokens)
    return Work.of(case, tokens * (moe.TOP_K * expert + router), experts_read * expert + router)
