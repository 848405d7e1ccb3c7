"""LoRA, under the keys of whichever of NeMo RL's trainers is enabled."""

from typing import Any

from samestep._recipe.backends import MEGATRON
from samestep._recipe.settings import Settings

_PEFT = f"{MEGATRON}.peft"
_SECTIONS = ("policy.dtensor_cfg.lora_cfg", "policy.automodel_cfg.lora_cfg", _PEFT)
# If the model is already an adapter, the engine refuses any of these that the recipe contradicts.
_SHAPE_KEYS = "dim", "alpha", "target_modules", "exclude_modules", "match_all_linear"


def select(s: Settings) -> None:
    s.learn(lora=_section(s) is not None)


def settings(s: Settings) -> dict[str, Any] | None:
    if not (section := _section(s)):
        return None
    given, shape = s.section(section), {name: f"{section}.{name}" for name in _SHAPE_KEYS}
    init = given["lora_A_init_method" if section == _PEFT else "lora_A_init"]
    return {
        "dim": given["dim"],
        "alpha": given["alpha"],
        "target_modules": given["target_modules"] or [],
        "exclude_modules": given["exclude_modules"] or [],
        "init": "kaiming" if init == "uniform" else init,
        "given": [name for name, key in shape.items() if s.given.get(key) and not s.why_off(key)],
    }


def identity(s: Settings) -> dict[str, Any]:
    """Uses names that belong to no trainer, since a resumed run may change its trainer."""
    chosen = settings(s) or {}
    return {f"lora.{name}": value for name, value in chosen.items() if name != "given"}


def _section(s: Settings) -> str | None:
    return next((section for section in _SECTIONS if s[f"{section}.enabled"]), None)
