"""The `teacher` section, for the engine."""

from dataclasses import asdict
from typing import Any

from samestep._recipe import layout, objectives, placement
from samestep._recipe.settings import Settings


def settings(s: Settings, domain_ranks: int) -> dict[str, Any] | None:
    if not objectives.has_teacher(s):
        return None
    if s["teacher.model_name"] is None:
        raise s.error("teacher.model_name", "is required: a hub name or a folder")
    sizes = layout.of_teacher(s, placement.read(s).trainer)
    kept = {"keep_bf16": [], "first_layers_in_bf16": 0, "last_layers_in_bf16": 0}
    return {
        "model_name": s["teacher.model_name"],
        "hf_config_overrides": s["teacher.hf_config_overrides"],
        "layout": asdict(sizes) | {"ranks_per_domain": 1, "domain_ranks": domain_ranks},
        "quantisation": kept | {"format": s["teacher.quantisation.format"]},
    }
