"""Which objective a recipe has.

Every objective runs on one loop, whose keys the rest of this package and the engine know by GRPO's
names. So another objective's section lends those keys to `grpo`, and takes them back at the end.
"""

import re
from typing import Any

from samestep._core.values import dig
from samestep._data import NO_ENVIRONMENT
from samestep._recipe import keys
from samestep._recipe.document import Document, Tree, inherit
from samestep._recipe.interpolation import nest
from samestep._recipe.settings import Settings

SUPERVISED = "sft", "dpo"

NAMES = "grpo", *SUPERVISED, "distillation"
_DISTILLATION_LOSS = [f"loss_fn.{x}" for x in ("kl_type", "mixed_kl_weight", "zero_outside_topk")]
_ROW_STYLE = [f"data.{name}" for name in ("add_bos", "add_eos", "add_generation_prompt")]
_OF_SAMPLING = (
    *("policy.generation", "policy.router_replay", "policy.router_replay.enabled"),
    *("loss_fn", "env", "reward_penalties", "grpo.max_val_samples"),
)
_OF_GRPO = "async_rl", "data_plane", "data_plane.enabled"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"policy.train_global_batch_size": 32},
    "dpo": {"policy.train_global_batch_size": 32},
    "distillation": {
        "data.default.env_name": NO_ENVIRONMENT,
        "distillation.num_generations_per_prompt": 1,
    },
}
_LOSS = {"sft": "val:val_loss", "dpo": "val:validation-default_loss", "distillation": "val:loss"}
_METRIC, _IS_HIGHER = "checkpointing.metric_name", "checkpointing.higher_is_better"


def named_in(written: Document) -> str:
    named = [name for name in NAMES if written.tree.get(name) is not None]
    if len(named) > 1:
        problem = f"a recipe has one objective, and this has {named[0]} too; set one to null"
        raise written.error(named[1], problem)
    return named[0] if named else "grpo"


def choose(written: Document) -> None:
    """Sets `written.objective`, before any `${...}` is evaluated."""
    name = written.objective = named_in(written)
    if name == "grpo":
        return
    if not isinstance(written.tree[name], dict):
        raise written.error(name, "must be a map, which may be empty")
    for key, value in _DEFAULTS[name].items():
        if dig(written.tree, *key.split(".")) is None:
            written.tree = inherit(written.tree, nest({key: value}))
    lent = [key for key in _shared(name) if key in written.tree[name]]
    written.tree["grpo"] = {key: f"${{{name}.{key}}}" for key in lent}
    places = {f"grpo.{key}": written.places.get(f"{name}.{key}") for key in lent}
    written.places |= {key: place for key, place in places.items() if place}


def select(s: Settings) -> None:
    """Switches off the keys of the other objectives."""
    name, reason = s.objective, f"the objective is {s.objective}"
    s.switch_off(reason, *(other for other in NAMES[1:] if other != name))
    if name != "grpo":
        s.switch_off(reason, *_OF_GRPO)
    if name in SUPERVISED:
        s.switch_off(f"{name} samples nothing", *_OF_SAMPLING)
    else:
        s.switch_off(reason, *_ROW_STYLE)
    if name == "distillation":
        others = {f"loss_fn.{key}" for key in keys.names_in("loss_fn")} - {*_DISTILLATION_LOSS}
        s.switch_off(reason, *others)
    else:
        s.switch_off(reason, *_DISTILLATION_LOSS)
    if not has_teacher(s):
        s.switch_off("neither distillation nor the opd estimator is used", "teacher")


def has_teacher(s: Settings) -> bool:
    return s.objective == "distillation" or bool(s["grpo.adv_estimator.name"] == "opd")


def rank_by_loss(s: Settings, has_rewards: bool) -> None:
    if s.objective == "grpo" or s.why_off(_METRIC):
        return
    if _METRIC not in s.given and not has_rewards:
        s.record(_METRIC, _LOSS[s.objective])
    if _IS_HIGHER not in s.given and str(s[_METRIC]).endswith("loss"):
        s.record(_IS_HIGHER, False)


def own_keys(s: Settings, objective: str) -> dict[str, Any]:
    """Those that it does not lend."""
    return {key: x for key, x in s.section(objective).items() if key not in _shared(objective)}


def take_back(s: Settings, resolved: Tree) -> Tree:
    """The resolved recipe, with the loop's keys in the objective's own section."""
    if s.objective == "grpo":
        return resolved
    lent = resolved.pop("grpo")
    resolved[s.objective] |= {key: lent[key] for key in _shared(s.objective) if key in lent}
    return resolved


def without_lent(s: Settings, by_key: dict[str, Any]) -> dict[str, Any]:
    is_grpo = s.objective == "grpo"
    return {key: value for key, value in by_key.items() if is_grpo or not key.startswith("grpo.")}


def respell(message: str, objective: str) -> str:
    """Names the loop's keys as the recipe does."""
    return re.sub(rf"\bgrpo(?=\.({'|'.join(_shared(objective))})\b)", objective, message)


def _shared(objective: str) -> list[str]:
    return [name for name in keys.names_in(objective) if f"grpo.{name}" in keys.HONOURED]
