"""Translates the settings of NeMo RL's backends to Samestep's backend-neutral keys."""

from typing import Any

from samestep._recipe import keys
from samestep._recipe.settings import Settings

MEGATRON = "policy.megatron_cfg"
MCORE = "policy.generation.mcore_generation_config"
VLLM_CFG = "policy.generation.vllm_cfg"
_TRAINERS = ("policy.dtensor_cfg", "policy.automodel_cfg", MEGATRON)
_ADAM = f"{MEGATRON}.optimizer"
# What the samplers call their limit on a prompt and its reply together.
SAMPLER_LENGTHS = keys.feeding("policy.max_total_sequence_length")
_SCHEDULE_DETAILS = (
    *("policy.warmup_steps", "policy.warmup_lr", "policy.decay_steps", "policy.min_lr"),
    *("policy.cooldown_steps", "policy.cooldown_shape"),
)


def refuse_two_trainers(s: Settings) -> None:
    """Runs early, because everything else assumes that only one backend's keys are in effect."""
    enabled = [trainer for trainer in _TRAINERS if s[f"{trainer}.enabled"]]
    if len(enabled) > 1:
        raise s.error(f"{enabled[1]}.enabled", f"{enabled[0]} is enabled too; disable one of them")


def translate(s: Settings) -> None:
    """Points each neutral key that the user left unset at the backend's key for it."""
    if s["policy.lr_schedule"]:  # A schedule is replaced whole, so that `constant` means constant.
        details = (key for neutral in _SCHEDULE_DETAILS for key in keys.spellings_of(neutral))
        s.switch_off("policy.lr_schedule is set, and wins", "policy.scheduler", *details)
    if s["policy.weight_decay"] is not None:
        s.switch_off("policy.weight_decay is set, and wins", f"{_ADAM}.weight_decay")
    for neutral in dict.fromkeys(entry.spells for entry in keys.HONOURED.values() if entry.spells):
        _link(s, neutral)
    for key, entry in keys.HONOURED.items():
        if (winner := entry.overridden_by) and not s.why_off(winner) and s[key] != s[winner]:
            s.switch_off(f"{winner} is set, and wins", key)
    _switch_off_unused_details(s)


def read(s: Settings, name: str) -> Any:
    """The value of a neutral key under `policy`, for code that runs before `translate`."""
    _link(s, f"policy.{name}")
    return s[f"policy.{name}"]


def spellings(*names: str) -> list[str]:
    """Neutral keys under `policy`, and what the backends call them."""
    neutrals = [f"policy.{name}" for name in names]
    return [key for neutral in neutrals for key in (neutral, *keys.spellings_of(neutral))]


def _link(s: Settings, neutral: str) -> None:
    """Two spellings that are in effect together, such as Adam's betas, make a list."""
    candidates = keys.spellings_of(neutral)
    if s.given.get(neutral) is not None:
        s.switch_off(f"{neutral} is set, and wins", *candidates)
    elif sources := [key for key in candidates if not s.why_off(key) and s[key] is not None]:
        s.sources[neutral] = sources


def _switch_off_unused_details(s: Settings) -> None:
    shape = s["policy.lr_schedule"]
    unused = []
    if shape == "constant":
        unused += ["policy.decay_steps", "policy.min_lr"]
    if shape not in (None, "wsd", "WSD"):
        unused += ["policy.cooldown_steps", "policy.cooldown_shape"]
    s.switch_off(f"a {shape} schedule has no use for it", *map(s.spelling, unused))
    if s["policy.moe_router_load_balancing_type"] in (None, "none"):
        s.switch_off("there is no balance loss", s.spelling("policy.moe_aux_loss_coeff"))
    # Megatron has an end value even for a constant weight decay, which would contradict ours.
    ours = any(s.given.get(f"policy.weight_decay{x}") is not None for x in ("", "_schedule"))
    if ours and s["policy.weight_decay_schedule"] == "constant":
        s.switch_off("the weight decay is constant", f"{MEGATRON}.scheduler.end_weight_decay")
        s.sources.pop("policy.final_weight_decay", None)


def max_grad_norm(s: Settings) -> float | None:
    norm = s[f"{_ADAM}.clip_grad" if s[f"{MEGATRON}.enabled"] else "policy.max_grad_norm"]
    return norm if norm is not None and norm > 0 else None


def max_sequence_length(s: Settings) -> int:
    """A sampler's own limit ends a sample just as the policy's does."""
    limits = (s[key] for key in ("policy.max_total_sequence_length", *SAMPLER_LENGTHS))
    return int(min(filter(None, limits)))
