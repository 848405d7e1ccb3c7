"""The keys that go with NeMo Gym."""

from copy import deepcopy
from typing import Any

from samestep._recipe import keys
from samestep._recipe.datasets import GYM
from samestep._recipe.settings import Settings

_SECTION = f"env.{GYM}"
_TOKEN_IDS = "reward_penalties.token_ids"
_EFFORT = f"{_SECTION}.effort_levels"
_PARALLEL = f"{_SECTION}.num_samples_in_parallel"
_QUEUE = "policy.generation.http_server.max_queue"


def select(s: Settings, env_names: set[str]) -> None:
    s.learn(gym=GYM in env_names, only_gym=env_names == {GYM})
    if GYM not in env_names:
        return
    s.pass_on(_SECTION)
    for key in s.given:  # Unknown keys here would otherwise pass for Gym's own.
        if keys.is_within(key, [_EFFORT]) and key not in keys.HONOURED:
            known = ", ".join(keys.names_in(_EFFORT))
            raise s.error(key, f"unknown key; effort_levels has {known}")
    if _QUEUE not in s.given and (s[_PARALLEL] or 0) > s[_QUEUE]:
        s.record(_QUEUE, s[_PARALLEL])


def notices(s: Settings) -> list[str]:
    found = []
    if s[f"{_EFFORT}.low_weight"] > 0 and not s[f"{_EFFORT}.low_string"]:
        found.append(f"{_EFFORT} changes no reward, as its low_string is empty.")
    if (s[_PARALLEL] or 0) > s[_QUEUE]:
        found.append(f"{_PARALLEL} is {s[_PARALLEL]:,}, but {_QUEUE} admits only {s[_QUEUE]:,}.")
    return found


def settings(s: Settings, server: dict[str, Any]) -> dict[str, Any]:
    ours = s.section(_SECTION) | {"effort_levels": s.section(_EFFORT)}
    written = deepcopy((s.tree.get("env") or {}).get(GYM) or {})
    return ours | {
        "config": {name: value for name, value in written.items() if name not in ours},
        "most_open": min(s[_PARALLEL] or _default_parallel(s), server["max_queue"]),
        "mask_flagged": s["env.should_mask_flagged_samples"],
        "reward_penalties": s.section("reward_penalties") | {"token_ids": s.section(_TOKEN_IDS)},
    }


def _default_parallel(s: Settings) -> int:
    """A timeout includes waiting for the sampler, so open only as many as it decodes at once."""
    if not s[f"{_SECTION}.timeout_s"]:
        return int(s[_QUEUE])
    ranks = s["cluster.gpus_per_node"] * s["cluster.num_nodes"]
    sequences = "policy.generation.max_batch_sequences"
    return int(max(s[sequences] * ranks, keys.HONOURED[sequences].default))


def identity(s: Settings) -> dict[str, Any]:
    """Gym's own configuration by dotted key, less the API keys, which checkpoints must not hold."""
    return {
        key: value
        for key, value in s.given.items()
        if keys.is_within(key, [_SECTION])
        and not (key in keys.HONOURED or key.endswith("api_key") or s.why_off(key))
    }
