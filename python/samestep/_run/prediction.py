"""Asks the engine whether a run will fit in memory."""

import json
import shlex
from typing import Any

from samestep._core.values import dig
from samestep._data import AnySplits
from samestep._errors import InputError
from samestep._models.hub import ModelSource, find_shape
from samestep._recipe import Recipe
from samestep._run.environments import has_episodes
from samestep._run.preparation import PreparedRun, engine_config, resumes

_MARGIN = 1.15  # A prediction may be this much too high, so only one beyond it refuses a run.
_FALLBACK = (
    "HybridEP will dispatch, as AllToAll could run out of memory. Both give the same bits. "
    "To keep AllToAll, set policy.moe_dispatcher=alltoall."
)
# What one rank sustains, unless cluster.hardware says otherwise. CPUs differ too much for the rest.
_CPU = {"link_gb_s": 1.0, "network_gb_s": 1.0, "host_gb_s": 25.0, "call_us": 300.0}
_H100 = {
    "tflops": 500.0,
    "memory_gb_s": 2400.0,
    "link_gb_s": 300.0,
    "network_gb_s": 40.0,
    "host_gb_s": 25.0,
    "call_us": 20.0,
}


def predict(
    recipe: Recipe, model: ModelSource, device: str, on_host: int, splits: AnySplits | None
) -> dict[str, Any]:
    from samestep._native import engine

    facts: dict[str, Any] = {
        "episodes": has_episodes(recipe),
        "memory_bytes_per_rank": _memory_bytes(recipe, device),
        "hardware": _hardware(recipe, device),
        **_keys_for_remedies(recipe),
    }
    if splits:
        lengths = splits.prompt_lengths()
        facts["shortest_prompt_tokens"] = int(lengths.min())
        facts["longest_prompt_tokens"] = int(lengths.max())
        facts["validation_prompts"] = len(splits.validation or ())
    config = json.dumps(engine_config(recipe, model, device))
    ranks = recipe.cluster["gpus_per_node"] * recipe.cluster["num_nodes"]
    plan: dict[str, Any] = json.loads(engine.plan(config, ranks, on_host, json.dumps(facts)))
    if plan["predicted_step_time"]:
        plan["predicted_step_time"]["hardware"] = facts["hardware"]
    if plan["falls_back_to_hybridep"]:
        plan["notices"].append(_FALLBACK)
    for remedy in plan["fit"]["remedies"]:
        # A wider layout needs more ranks, so it also resets the keys that ask for replicas.
        if any("_parallel_size=" in override for override in remedy["overrides"]):
            remedy["overrides"] += [f"{key}=1" for key in recipe.replica_keys]
    return plan


def _hardware(recipe: Recipe, device: str) -> dict[str, float] | None:
    stated = {name: value for name, value in recipe.hardware.items() if value}
    figures = (_H100 if device.startswith("cuda") else _CPU) | stated
    return figures if figures.keys() == _H100.keys() else None


def _memory_bytes(recipe: Recipe, device: str) -> int | None:
    """One rank's memory. None leaves the engine to use this host's."""
    import torch

    if named := recipe.cluster["memory_per_rank_gib"]:
        return int(min(max(named * 2**30, 1), 2**50))
    if device.startswith("cuda") and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(torch.device(device).index or 0).total_memory)
    return None


def _keys_for_remedies(recipe: Recipe) -> dict[str, str]:
    """Which keys take effect depends on what the recipe has enabled."""

    def first_enabled(*sections: str) -> str | None:
        return next((x for x in sections if dig(recipe.resolved, "policy", x, "enabled")), None)

    batching = first_enabled("dynamic_batching", "sequence_packing")
    micro_batch = f"{batching}.train_mb_tokens" if batching else "train_micro_batch_size"
    trainer = first_enabled("megatron_cfg", "automodel_cfg") or "dtensor_cfg"
    lora = "peft" if trainer == "megatron_cfg" else "lora_cfg"
    return {"micro_batch_key": f"policy.{micro_batch}", "lora_section": f"policy.{trainer}.{lora}"}


def describe_fit(fit: dict[str, Any]) -> str:
    lines = [fit["summary"], *["Each of these would fit:"] * bool(fit["remedies"])]
    for remedy in fit["remedies"]:
        lines.append(f"  {shlex.join(remedy['overrides'])}")
        lines.append(f"    That needs {in_units(remedy['needed_bytes'])}. {remedy['note']}")
    return "\n".join(lines)


def in_units(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def check_memory(recipe: Recipe, prepared: PreparedRun, on_host: int) -> dict[str, str]:
    """Refuses a run that clearly will not fit, and warns of one that may not. Returns what the
    planner has changed in the engine's `parallel` section."""
    model = find_shape(recipe.model_name, recipe.locate)
    plan = predict(recipe, model, prepared.device, on_host, prepared.splits)
    if plan["falls_back_to_hybridep"]:
        prepared.progress.notice(_FALLBACK)
        return {"dispatcher": "hybridep"}
    fit = plan["fit"]
    if fit["verdict"] in ("fits", "unknown"):
        return {}
    certain = fit["needed_bytes" if _is_held_to_the_longest(recipe) else "least_bytes"]
    if certain > _MARGIN * fit["memory_bytes"] and recipe.cluster["check_memory"]:
        raise InputError(
            f"{describe_fit(fit)}\n`samestep plan` shows the parts. "
            "To train regardless, set cluster.check_memory=false."
        )
    prepared.progress.notice(describe_fit(fit))
    return {}


def _is_held_to_the_longest(recipe: Recipe) -> bool:
    """Whether the longest samples must fit. Many recipes set limits that samples never reach."""
    if resumes(recipe):
        return False  # It has shown that it can run.
    fixed_lengths = recipe.engine["policy"]["generation"]["ignore_eos"]
    return bool(fixed_lengths or recipe.cluster["memory_per_rank_gib"])
