"""Whole runs on local ranks: the dispatchers by logprob chunk, memory by layout, and lag."""

from collections.abc import Sequence
from statistics import mean, median

from harness import figures, files
from harness.contest import Contest
from harness.side import Result, Side, expect
from workloads.dispatch import across_link
from workloads.scale import SMALL_MODEL
from workloads.step import SPARSE_MODEL

STEPS, PROMPTS = 20, 8
_FOUR = "cluster.gpus_per_node=4"
_NARROW = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 8192}
_SKEWED = (
    SPARSE_MODEL | _NARROW | {"num_experts": 128, "moe_intermediate_size": 64, "router_skew": 4}
)
_DEEP = {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 1536, "vocab_size": 8192}
_MEDIANS = {
    "timing/train/total_step_time": ("step s", 1),
    "timing/train/policy_training": ("policy s", 1),
    "timing/train/policy_and_reference_logprobs": ("logprob s", 1),
    "performance/tokens_per_sec_per_gpu": ("tokens/s/rank", 1),
    "moe/dispatched_rows": ("1000 rows", 1e3),
    "moe/dispatch_buffer_bytes": ("buffers MB", 1e6),
    "moe/max_expert_load": ("largest load", 1),
}
_LAYOUTS = {
    "data": [],
    **{kind: [f"policy.{kind}_parallel_size=4"] for kind in ("tensor", "expert", "pipeline")},
}


def dispatchers(contest: Contest) -> Result:
    """All experts are in one domain, as in the H100 recipe."""
    model = str(files.generated("model", **_SKEWED))
    sides = [
        _dispatching(model, kind, chunk)
        for kind in ("alltoall", "hybridep")
        for chunk in (512, 1024)
    ]
    runs = {name: results[0]["rows"] for name, results in contest.alternate(sides, 1).items()}
    if len({rows[0]["train/reward"] for rows in runs.values()}) > 1:
        raise SystemExit("The first step's samples differ between the sides.")
    table = [
        [
            name,
            *(
                figures.show(figures.spread(row[key] for row in rows), unit)
                for key, (_, unit) in _MEDIANS.items()
            ),
            *(f"{rows[step - 1]['memory/peak_bytes'] / 1e9:.3f}" for step in (2, STEPS)),
            f"{max(row['train/max_logprob_gap'] for row in rows):g}",
        ]
        for name, rows in runs.items()
    ]
    headings = [heading for heading, _ in _MEDIANS.values()]
    figures.print_table(["", *headings, "peak GB at 2", f"at {STEPS}", "gap"], table)
    return {
        name: {key: median(row[key] for row in rows) for key in _MEDIANS}
        for name, rows in runs.items()
    }


def dispatchers_across_link(_: Contest) -> Result:
    """Two hosts of two ranks each, joined at 100 Mbit/s. The first step warms up."""
    model = str(files.generated("model", **_SKEWED))
    apart = ["cluster.gpus_per_node=2", "cluster.num_nodes=2", "policy.hybridep.ranks_per_domain=2"]
    seconds = {}
    for kind in ("alltoall", "hybridep"):
        rows = across_link(_dispatching(model, kind, 1024, 4, apart), "100mbit")[0]["rows"][1:]
        seconds[kind] = figures.spread(row["timing/train/total_step_time"] for row in rows)
        sent = median(row["moe/cross_domain_bytes"] for row in rows)
        print(f"{kind}: {figures.show(seconds[kind])} s a step, and {sent / 1e6:.0f} MB of rows")
    speedup = seconds["alltoall"]["median"] / seconds["hybridep"]["median"]
    print(f"HybridEP's step is {speedup:.2f}x as fast.")
    return {"seconds": seconds, "speedup": speedup}


def shards(contest: Contest) -> Result:
    model = str(files.generated("model", **SPARSE_MODEL))
    short = ["policy.generation.max_new_tokens=8"]
    layouts = {"one rank": []} | {kind: [_FOUR, *sizes] for kind, sizes in _LAYOUTS.items()}
    sides = [
        _side(f"Samestep, {kind}", model, 2, 1, short + more) for kind, more in layouts.items()
    ]
    keys = "memory/model_state_bytes", "memory/peak_bytes"
    runs = contest.alternate(sides, 1)
    sizes = {name: [results[0]["rows"][-1][key] for key in keys] for name, results in runs.items()}
    whole = next(iter(sizes.values()))
    table = [
        [
            name,
            *(f"{size / 1e9:.2f} ({size / of:.2f}x)" for size, of in zip(own, whole, strict=True)),
        ]
        for name, own in sizes.items()
    ]
    figures.print_table(["Largest rank", "model state GB", "peak GB"], table)
    return {name: dict(zip(keys, own, strict=True)) for name, own in sizes.items()}


def lag(contest: Contest) -> Result:
    """One rank trains and one samples. Small batches make sampling about as slow as training."""
    model = str(files.generated("model", **SMALL_MODEL | _DEEP))
    apart = [
        *("cluster.gpus_per_node=2", "policy.generation.colocated.enabled=false"),
        "policy.generation.colocated.resources.gpus_per_node=1",
        "policy.generation.max_batch_sequences=1",
        *("grpo.num_generations_per_prompt=2", "loss_fn.use_importance_sampling_correction=true"),
    ]
    sides = [
        _side(f"Samestep, lag {lag}", model, 2, 10, [*apart, f"grpo.async_grpo.enabled={lag > 0}"])
        for lag in (0, 1)
    ]
    runs = contest.alternate(sides)
    phases = {"seconds": "total_step_time", "sampling": "generation", "training": "policy_training"}
    for result in (result for results in runs.values() for result in results):
        steady = result["rows"][2:-1]  # The last step has no rollout beside it.
        result |= {
            name: mean(row[f"timing/train/{key}"] for row in steady) for name, key in phases.items()
        }
    compared = figures.compare(runs, {name: name for name in phases})
    speedup = 1 / compared[sides[1].name]["over_first_side"]["seconds"]
    print(f"Lag 1 takes {speedup:.2f}x the steps an hour of lag 0.")
    return {"sides": compared, "speedup": speedup}


def _dispatching(
    model: str, dispatcher: str, chunk: int, steps: int = STEPS, more: Sequence[str] = ()
) -> Side:
    overrides = [
        *(_FOUR, "policy.expert_parallel_size=4", f"policy.moe_dispatcher={dispatcher}"),
        *(f"policy.logprob_chunk_size={chunk}", "loss_fn.reference_policy_kl_penalty=0.01"),
        *more,
    ]
    return _side(f"Samestep, {dispatcher}, {chunk}", model, PROMPTS, steps, overrides)


def _side(name: str, model: str, prompts: int, steps: int, overrides: list[str]) -> Side:
    overrides = [f"grpo.num_prompts_per_step={prompts}", *overrides]
    task = {"model": model, "prompts": prompts * steps, "overrides": overrides}
    return Side(name, "ranks_samestep", task=task, check=expect(steps=steps))
