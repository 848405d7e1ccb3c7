"""One whole GRPO step against TRL, on SmolLM2 and on a generated Qwen3-MoE."""

from dataclasses import replace

from harness import environments, figures, files, machine, tiles
from harness.contest import Contest
from harness.side import Result, Settings, Side, expect
from tasks import step

SPARSE_MODEL = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "moe_intermediate_size": 384,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.0,  # Neither side has a balance loss.
    "vocab_size": 49152,
}
_BATCH = step.PROMPTS * step.SAMPLES
_CHECK = expect(
    steps=step.STEPS,
    tokens=_BATCH * (step.PROMPT_TOKENS + step.SAMPLE_TOKENS),
    trained_tokens=_BATCH * step.SAMPLE_TOKENS,
)


def dense(contest: Contest) -> Result:
    ours = _samestep(step.MODEL)
    trl = _best_trl(contest, step.MODEL, {}, [])
    frugal = ours.having({"overrides": ["policy.activation_checkpointing=true"]})
    # In pure BF16, TRL keeps less than half the state, and most of an update is lost to rounding.
    with_masters = [
        replace(side.having({"dtype": "float32", "autocast": True}), name="TRL, FP32 masters")
        for side in trl
        if side.settings["dtype"] != "float32"
    ]
    others = [replace(frugal, name="Samestep, checkpointed"), *with_masters]
    return _compare(contest, [ours, *trl, *others])


def sparse(contest: Contest) -> Result:
    model = files.generated("model", **SPARSE_MODEL)
    ours = _samestep(str(model))
    # The third path, batched_mm, would copy 38 GB of weights for the prompts.
    grouped, eager = ({"experts_implementation": name} for name in ("grouped_mm", "eager"))
    trl = _best_trl(contest, str(model), grouped, [eager])
    result = _compare(contest, [ours, *trl, *tiles.sides(contest, ours, model, (16, 128, 1024))])
    if {tiles.DEFAULT, tiles.TUNED} <= set(sides := result["sides"]):
        default, tuned = (sides[name]["seconds"]["median"] for name in (tiles.DEFAULT, tiles.TUNED))
        result["tuning_speedup"] = default / tuned
        print(f"Tuned tiles are {default / tuned:.2f}x as fast as the default ones.")
    return result


def _samestep(model: str) -> Side:
    return Side("Samestep", "step_samestep", task={"model": model}, check=_CHECK)


def _best_trl(contest: Contest, model: str, start: Settings, more: list[Settings]) -> list[Side]:
    dtype = machine.torch_dtypes()[0]
    start = {"dtype": dtype, "autocast": False, "micro_batch": 16, "keep_memory": True} | start
    changes: list[Settings] = [{"micro_batch": 4}, {"keep_memory": False}, *more]
    if dtype != "float32":
        changes += [{"dtype": "float32", "autocast": autocast} for autocast in (True, False)]
    trl = Side("TRL", "step_trl", environments.TRANSFORMERS, {"model": model}, start, check=_CHECK)
    return contest.search(trl, changes)


def _compare(contest: Contest, entrants: list[Side]) -> Result:
    columns = {"seconds": "seconds", "sampling_seconds": "of which sampling"}
    sides = figures.compare(contest.alternate(entrants), columns)
    return {"sides": sides} | figures.against_fastest(sides, ["TRL"])
