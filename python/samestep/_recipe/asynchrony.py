"""Asynchronous GRPO, and NeMo RL's single controller (`async_rl`) with its data plane."""

from typing import Any

from samestep._recipe import placement
from samestep._recipe.backends import MCORE
from samestep._recipe.datasets import GYM
from samestep._recipe.settings import Settings

_ENABLED = "grpo.async_grpo.enabled"
_IN_FLIGHT = "grpo.async_grpo.in_flight_weight_updates"
_RECOMPUTE = "grpo.async_grpo.recompute_kv_cache_after_weight_updates"
_CORRECTION = "loss_fn.use_importance_sampling_correction"
_SAMPLER = "async_rl.sampler.name"
_OPEN_GROUPS, _BUFFER = "async_rl.max_inflight_prompts", "async_rl.max_buffered_rollouts"
_ENV_TIMEOUT = "async_rl.rollout_failure.native.env_timeout_s"
_GYM_TIMEOUT = "async_rl.rollout_failure.nemo_gym.rollout_timeout_s"
_SMALLEST_DEFAULT_BUFFER = 64  # NeMo RL's default, whatever the step's size.


def select(s: Settings) -> None:
    has_controller = bool(s["data_plane.enabled"]) and s.tree.get("async_rl") is not None
    s.learn(single_controller=has_controller)
    wanted = s[_IN_FLIGHT] or (has_controller and (_lag(s) > 0 or s[_SAMPLER] == "windowed"))
    s.learn(updates_in_flight=wanted and not placement.is_colocated(s))


def link_timeouts(s: Settings, env_names: set[str]) -> None:
    """Gives the single controller's timeouts to the environments that set none of their own."""
    for source, names in {_ENV_TIMEOUT: env_names - {GYM}, _GYM_TIMEOUT: env_names & {GYM}}.items():
        takers = [key for name in names if (key := f"env.{name}.timeout_s") not in s.given]
        if not takers:
            s.switch_off(
                "env.*.timeout_s wins" if names else "no dataset has such episodes", source
            )
        elif s[source]:
            s.sources |= {key: [source] for key in takers}


def correct_by_default(s: Settings) -> None:
    """Off-policy samples bias the gradient unless importance sampling weights them."""
    wanted = _why_off_policy(s) or s["loss_fn.truncated_importance_sampling_type"]
    if wanted and _CORRECTION not in s.given and not s.why_off(_CORRECTION):
        s.record(_CORRECTION, True)


def notices(s: Settings) -> list[str]:
    found = []
    if s.facts["single_controller"] and (groups := s[_OPEN_GROUPS]) > _buffer(s):
        found.append(f"{_OPEN_GROUPS} is {groups:,}, but {_BUFFER} holds only {_buffer(s):,}.")
    is_off = not (s[_CORRECTION] or s.why_off(_CORRECTION))
    if (source := _why_off_policy(s)) and is_off:  # NeMo RL allows this too.
        found.append(f"{_CORRECTION} is off, so samples of {source} count as the policy's own.")
    return found


def settings(s: Settings) -> dict[str, Any]:
    config: dict[str, Any] = {
        "max_trajectory_age_steps": _lag(s),
        "in_flight_weight_updates": s.facts["updates_in_flight"],
        "recompute_kv_cache_after_weight_updates": _recomputes(s),
    }
    if not s.facts["single_controller"]:
        return config
    return config | {
        "sampler": s[_SAMPLER],
        "sample_freshest_first": s["async_rl.sampler.sample_freshest_first"],
        "min_groups_for_streaming_train": s["async_rl.min_groups_for_streaming_train"],
        "max_inflight_prompts": s[_OPEN_GROUPS],
        "max_buffered_rollouts": _buffer(s),
    }


def data_plane(s: Settings) -> dict[str, Any] | None:
    store = s.section("data_plane")
    sizes = {name: size for name, size in s.section("data_plane.mooncake_cpu").items() if size}
    return store | sizes if store.pop("enabled") else None


def identity(s: Settings) -> dict[str, Any]:
    """Uses the backend-neutral keys, since a resumed run may change its backend.

    A single controller's in-flight updates follow from its placement, which may change too.
    """
    return {_IN_FLIGHT: bool(s[_IN_FLIGHT]), _RECOMPUTE: _recomputes(s)}


def _lag(s: Settings) -> int:
    if s.facts["single_controller"]:
        limit = "lookahead" if s[_SAMPLER] == "in_order" else "staleness"
        return int(s[f"async_rl.sampler.max_{limit}_versions"])
    return int(s["grpo.async_grpo.max_trajectory_age_steps"]) if s[_ENABLED] else 0


def _buffer(s: Settings) -> int:
    wanted = min((_lag(s) + 1) * s["grpo.num_prompts_per_step"], 2**31 - 1)
    return int(s[_BUFFER] or max(_SMALLEST_DEFAULT_BUFFER, wanted, s[_OPEN_GROUPS]))


def _why_off_policy(s: Settings) -> str | None:
    if _lag(s) > 0:
        return "older weights"
    return "quantised weights" if s.facts["quantisation"] else None


def _recomputes(s: Settings) -> bool:
    asked = s[_RECOMPUTE] or s["async_rl.recompute_kv_cache_after_weight_updates"]
    return bool(asked) or s[f"{MCORE}.kv_cache_management_mode"] == "recompute"
