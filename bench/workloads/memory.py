"""The peak that `samestep plan` predicts, against the one that training then has."""

from typing import NamedTuple

from harness import figures, files
from harness.contest import Contest
from harness.side import Result, Settings, Side, expect
from tasks import step
from workloads.scale import SMALL_MODEL
from workloads.step import SPARSE_MODEL

TOLERANCE = 0.15

NARROW = SMALL_MODEL | {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 1536}
NARROW |= {"vocab_size": 8192}
SPARSE = SPARSE_MODEL | {"num_hidden_layers": 2, "vocab_size": 8192}
_HYBRID = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEM*EM-",
    "hidden_size": 768,
    "intermediate_size": 2048,
    "mamba_num_heads": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "moe_shared_expert_intermediate_size": 1024,
    "vocab_size": 8192,
}
_WIDE = NARROW | {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 12}
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_KL = "loss_fn.reference_policy_kl_penalty=0.01"
_SAVE = "checkpointing.enabled=true"
_LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
_RECOMPUTE = "policy.activation_checkpointing=true"
_TWO, _FOUR = "cluster.gpus_per_node=2", "cluster.gpus_per_node=4"
_LONG = "policy.max_total_sequence_length=1024", "policy.train_micro_batch_size=8"
_VERY_LONG = ("policy.max_total_sequence_length=6144",)
_APART = (
    "policy.generation.colocated.enabled=false",
    "policy.generation.colocated.resources.gpus_per_node=1",
)


class Case(NamedTuple):
    model: str | Settings  # A name on the hub, or the shape of one to generate.
    overrides: tuple[str, ...] = ()
    prompts: int = 2
    prompt_tokens: int = 128
    samples: int = 4
    sample_tokens: int = 32


CASES = {
    "Dense, with KL and saving": Case(step.MODEL, (_KL, _SAVE)),
    "Dense, long prompts": Case(NARROW, _LONG, prompts=8, prompt_tokens=768),
    "MoE": Case(SPARSE, prompts=4, prompt_tokens=256),
    "Nemotron-H": Case(_HYBRID, prompts=4, prompt_tokens=256),
    "Dense, LoRA, with KL": Case(step.MODEL, (_LORA, _KL), prompt_tokens=384, sample_tokens=8),
    "Granite MoE, LoRA, saving": Case(_GRANITE, (_LORA, _SAVE), sample_tokens=8),
    "Data 2": Case(step.MODEL, (_TWO,)),
    "Expert 4, AllToAll": Case(SPARSE, (_FOUR, "policy.expert_parallel_size=4"), 8, 256),
    "Tensor 2, recomputed": Case(
        NARROW, (_TWO, "policy.tensor_parallel_size=2", _RECOMPUTE, *_LONG), 8, 768
    ),
    "Pipeline 2, Nemotron-H": Case(_HYBRID, (_TWO, "policy.pipeline_parallel_size=2"), 4, 256),
    "Expert 2, HybridEP, LoRA": Case(
        SPARSE,
        (_TWO, "policy.expert_parallel_size=2", "policy.moe_dispatcher=hybridep", _LORA),
        8,
        256,
    ),
    "Data 2, sharded weights": Case(step.MODEL, (_TWO, _KL, "policy.shard_weights=true")),
    "One long sequence": Case(_WIDE, _VERY_LONG, 1, 6000, 2, 8),
    "The same on 4 context ranks": Case(
        _WIDE, (*_VERY_LONG, _FOUR, "policy.context_parallel_size=4"), 1, 6000, 2, 8
    ),
    "Sampler apart, saving": Case(SPARSE, (_TWO, *_APART, _SAVE)),
}


def measure(contest: Contest) -> Result:
    runs = contest.alternate([side_of(name, case) for name, case in CASES.items()], repeats=1)
    results = {name: results[0] for name, results in runs.items()}
    rows = []
    for name, result in results.items():
        result["error"] = result["predicted"] / result["measured"] - 1
        sizes = result["predicted"], result["measured"], result["parts"]["runtime"]
        rows.append([name, *(f"{size / 1e9:.2f}" for size in sizes), f"{result['error']:+.1%}"])
    figures.print_table(["GB", "predicted", "measured", "runtime", "error"], rows)
    misses = [name for name, result in results.items() if abs(result["error"]) > TOLERANCE]
    print(f"Beyond {TOLERANCE:.0%}: {', '.join(misses) or 'none'}.")
    return {"sides": results, "misses": misses}


def side_of(name: str, case: Case) -> Side:
    model = case.model if isinstance(case.model, str) else files.generated("model", **case.model)
    overrides = [
        f"grpo.num_generations_per_prompt={case.samples}",
        f"policy.generation.max_new_tokens={case.sample_tokens}",
        *case.overrides,
    ]
    task = {
        "model": str(model),
        "prompts": case.prompts,
        "prompt_tokens": case.prompt_tokens,
        "overrides": overrides,
    }
    return Side(f"Samestep: {name}", "memory_samestep", task=task, check=expect(steps=step.STEPS))
