"""An agent's answer to /run, as a trajectory."""

import math
from collections.abc import Callable
from typing import Any

from samestep._core.values import dig
from samestep._environments.episodes import AgentTurn, Trajectory
from samestep._environments.gym.penalties import Penalties


def read_result(
    ticket: int,
    result: Any,
    penalties: Penalties,
    mask_flagged: bool,
    shape: Callable[[float, int], float] = lambda reward, _: reward,
) -> Trajectory:
    """Raises ValueError, saying what is wrong, if nothing can be learnt from the result.

    `shape` gets the reward and the length of the last turn.
    """
    items = dig(result, "response", "output")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("its result has no list response.output")
    if not _is_finite(reward := result.get("reward")):
        raise ValueError(f"its reward is {reward!r:.80}")
    # Only the last item of each call to the model carries ids.
    turns = [_read_turn(item, penalties) for item in items if item.get("generation_token_ids")]
    if not turns:
        raise ValueError(
            "its result has no sampled ids, as when the first prompt, with its tools, leaves no "
            "room in policy.max_total_sequence_length"
        )
    flagged = result.get("mask_sample") or dig(result, "instance_config", "mask_sample")
    reward = shape(float(reward), len(turns[-1].token_ids))
    return Trajectory(
        ticket,
        turns,
        reward=0.0 if penalties.forfeits_reward(items, turns) else reward,
        masked=mask_flagged and bool(flagged),
        truncated=dig(result, "response", "incomplete_details", "reason") == "max_output_tokens",
    )


def _read_turn(item: dict[str, Any], penalties: Penalties) -> AgentTurn:
    prompt, ids = _read_ids(item, "prompt_token_ids"), _read_ids(item, "generation_token_ids")
    logprobs = item.get("generation_log_probs")
    if not (isinstance(logprobs, list) and len(logprobs) == len(ids)):
        raise ValueError("its generation_log_probs are not one for each sampled id")
    if not all(map(_is_finite, logprobs)):
        raise ValueError("its generation_log_probs are not all finite numbers")
    return AgentTurn(prompt, ids, logprobs, *penalties.flags(item))


def _read_ids(item: dict[str, Any], key: str) -> list[int]:
    ids = item.get(key)
    if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**31 for i in ids)):
        raise ValueError(f"its {key} are not a list of token ids")
    return ids


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
