"""LoRA: `policy.lora`, over the keys of whichever of NeMo RL's trainers is enabled."""

from typing import Any

from samestep._core.values import as_list
from samestep._recipe.backends import MEGATRON
from samestep._recipe.settings import Settings

_PEFT = f"{MEGATRON}.peft"
_SECTIONS = ("policy.dtensor_cfg.lora_cfg", "policy.automodel_cfg.lora_cfg", _PEFT)
# If the model is already an adapter, the engine refuses any of these that the recipe contradicts.
_SHAPE_KEYS = "dim", "alpha", "target_modules", "exclude_modules", "match_all_linear"
_REPLACED = {"rank": ["dim"], "alpha": ["alpha"], "targets": ["target_modules", "match_all_linear"]}


def select(s: Settings) -> None:
    is_enabled = s["policy.lora.enabled"]
    if is_enabled is False:
        switches = (key for section in _SECTIONS for key in (f"{section}.enabled", section))
        s.switch_off("policy.lora.enabled is false", *switches, "policy.lora")
    s.learn(lora=bool(is_enabled or s["policy.lora.rank"] or _section(s)))
    for name in _own_keys(s):
        if not s.facts["lora"]:
            raise s.error(f"policy.lora.{name}", "needs policy.lora.rank, which turns LoRA on")
        replaced = (f"{section}.{key}" for section in _SECTIONS for key in _REPLACED[name])
        s.switch_off(f"policy.lora.{name} is set, and wins", *replaced)


def settings(s: Settings) -> dict[str, Any] | None:
    if not s.facts["lora"]:
        return None
    section = _section(s) or _SECTIONS[0]  # One that is switched off has its defaults.
    own = {_REPLACED[name][0]: value for name, value in _own_keys(s).items()}
    given, shape = s.section(section) | own, {name: f"{section}.{name}" for name in _SHAPE_KEYS}
    stated = {name for name, key in shape.items() if s.given.get(key) and not s.why_off(key)}
    init = given["lora_A_init_method" if section == _PEFT else "lora_A_init"]
    targets = as_list(given["target_modules"])
    return {
        "dim": given["dim"],
        "alpha": given["alpha"],
        "target_modules": [] if targets == ["all-linear"] else targets,
        "exclude_modules": given["exclude_modules"] or [],
        "init": "kaiming" if init == "uniform" else init,
        "given": [name for name in _SHAPE_KEYS if name in stated or name in own],
    }


def identity(s: Settings) -> dict[str, Any]:
    """Uses names that belong to no trainer, since a resumed run may change its trainer."""
    chosen = settings(s) or {}
    return {f"lora.{name}": value for name, value in chosen.items() if name != "given"}


def _own_keys(s: Settings) -> dict[str, Any]:
    return {name: x for name in _REPLACED if (x := s[f"policy.lora.{name}"]) is not None}


def _section(s: Settings) -> str | None:
    return next((section for section in _SECTIONS if s[f"{section}.enabled"]), None)
