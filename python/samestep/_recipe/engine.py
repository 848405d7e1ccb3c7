"""The configuration that the C++ engine reads, in which every key is always present.

Keys are passed on as they are, unless they are declared with `to_engine: false`. The functions here
add what has to be translated or computed.
"""

from typing import Any

from samestep._recipe import (
    asynchrony,
    backends,
    keys,
    lora,
    objectives,
    quantisation,
    schedules,
    teacher,
)
from samestep._recipe.document import inherit
from samestep._recipe.interpolation import nest
from samestep._recipe.settings import Settings

Config = dict[str, Any]

_SECTIONS = ("grpo", "loss_fn", "checkpointing", "data", "policy")
_WITHHELD = {key for key, entry in keys.ENTRIES.items() if not entry.to_engine}
_PASSED_ON = [
    key
    for key in keys.HONOURED
    if keys.is_within(key, _SECTIONS) and not keys.is_within(key, _WITHHELD)
]
# What the engine gets for a limit that is null. No run reaches either.
_ENDLESS = {"max_num_epochs": 2**31 - 1, "max_num_steps": 2**53}


def build(s: Settings, environments: set[str], parallel: Config) -> Config:
    strictest = min((s[f"env.{name}.max_unscored_fraction"] for name in environments), default=0)
    computed = {
        "objective": s.objective,
        "teacher": teacher.settings(s, parallel["trainer"]["domain_ranks"]),
        "grpo": _grpo(s),
        **{name: objectives.own_keys(s, name) for name in ("dpo", "distillation")},
        "checkpointing": _checkpointing(s),
        "data": {"max_unscored_fraction": strictest},
        "logger": {"rollout_groups_per_step": s["logger.rollout_groups_per_step"]},
        "policy": _policy(s),
        "parallel": parallel,
    }
    config: Config = inherit(nest({key: s[key] for key in _PASSED_ON}), computed)
    return inherit(config, _supervised(s)) if s.objective in objectives.SUPERVISED else config


def _supervised(s: Settings) -> Config:
    """A row is a group, of one sample or of two, and a step makes one update."""
    batches, rows = s[f"{s.objective}.val_batches"], s[f"{s.objective}.val_global_batch_size"]
    steps = {
        "num_prompts_per_step": s["policy.train_global_batch_size"],
        "num_generations_per_prompt": 2 if s.objective == "dpo" else 1,
        "max_val_samples": batches * rows if batches > 0 else None,
    }
    return {"grpo": steps, "policy": {"train_global_batch_size": None}}


def _grpo(s: Settings) -> Config:
    endless = {name: limit for name, limit in _ENDLESS.items() if s[f"grpo.{name}"] is None}
    return endless | {
        "max_rollout_turns": s["grpo.max_rollout_turns"] or 1,
        "max_val_samples": None if s.facts["gym"] else s["grpo.max_val_samples"],
        "val_period": max(s["grpo.val_period"], 0) if s.facts["validation"] else 0,
        "async_grpo": asynchrony.settings(s),
    }


def _checkpointing(s: Settings) -> Config:
    metric = None if s.why_off("checkpointing.metric_name") else s["checkpointing.metric_name"]
    if metric:
        stage, _, name = metric.partition(":")
        validation = "validation-default" if s.objective == "dpo" else "validation"
        name = name.removeprefix("validation-default_")
        metric = f"{validation if stage == 'val' else stage}/{name}"
    seconds = None
    if deadline := s["checkpointing.checkpoint_must_save_by"]:
        days, hours, minutes, seconds = map(int, deadline.split(":"))
        seconds += 60 * (minutes + 60 * (hours + 24 * days))
    return {"metric_name": metric, "must_save_by_seconds": seconds}


def _policy(s: Settings) -> Config:
    policy = s.section("policy")
    # With neither kind of batching on, these keys fall back to their defaults: whole sequences.
    batching = "dynamic_batching" if s["policy.dynamic_batching.enabled"] else "sequence_packing"
    decay_vectors = policy["decay_vectors"]
    if decay_vectors is None:
        decay_vectors = not s[f"{backends.MEGATRON}.enabled"]
    return {
        "lora": lora.settings(s),
        "max_total_sequence_length": backends.max_sequence_length(s),
        "train_mb_tokens": s[f"policy.{batching}.train_mb_tokens"],
        "logprob_mb_tokens": s[f"policy.{batching}.logprob_mb_tokens"],
        "activation_checkpointing": bool(policy["activation_checkpointing"]),
        "freeze_moe_router": bool(policy["freeze_moe_router"]),
        "moe_router_load_balancing_type": policy["moe_router_load_balancing_type"] or "none",
        "moe_router_bias_update_rate": policy["moe_router_bias_update_rate"] or 0.0,
        "moe_router_enable_expert_bias": s[f"{backends.MEGATRON}.moe_router_enable_expert_bias"],
        "router_replay": bool(s["policy.router_replay.enabled"]),
        "max_grad_norm": backends.max_grad_norm(s),
        "adamw": {
            "beta1": policy["adam_betas"][0],
            "beta2": policy["adam_betas"][1],
            "eps": policy["adam_eps"],
            "decay_vectors": decay_vectors,
        },
        "lr_schedule": schedules.learning_rate(s),
        "weight_decay_schedule": schedules.weight_decay(s),
        "generation": _generation(s),
    }


def _generation(s: Settings) -> Config:
    top_ks = {name: s[f"policy.generation.{name}"] for name in ("top_k", "val_top_k")}
    unlimited = {name: None for name, top_k in top_ks.items() if top_k in (0, -1)}
    return unlimited | {"quantisation": quantisation.settings(s)}
