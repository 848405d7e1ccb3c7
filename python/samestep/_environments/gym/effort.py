"""NeMo RL's `effort_levels`: where the question asks for little effort, short replies earn more."""

from collections.abc import Mapping
from typing import Any


def shape_by_effort(
    levels: dict[str, Any], request: Mapping[str, Any], reward: float, last_turn_tokens: int
) -> float:
    marker = levels.get("low_string")
    if not marker or levels["low_weight"] <= 0 or marker not in _last_question(request["input"]):
        return reward
    brevity = min(levels["low_weight"] * (1 - last_turn_tokens / levels["low_ub"]), 1.0)
    return reward + brevity * (reward if brevity > 0 else levels["low_penalty"])


def _last_question(items: str | list[dict[str, Any]]) -> str:
    if isinstance(items, str):
        return items
    asked = [item.get("content") for item in items if item.get("role") == "user"]
    content = (asked[-1] if asked else None) or ""
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)
