"""NeMo RL's `effort_levels`: where the question asks for little effort, short replies earn more."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Effort(NamedTuple):
    low_weight: float = 0.0
    low_penalty: float = 1.0
    low_ub: int = 64000  # The length at which the bonus turns into a penalty.
    low_string: str = ""

    def shape(self, request: Mapping[str, Any], reward: float, last_turn_tokens: int) -> float:
        if self.low_weight <= 0 or not self.low_string:
            return reward
        if self.low_string not in _last_question(request["input"]):
            return reward
        brevity = min(self.low_weight * (1 - last_turn_tokens / self.low_ub), 1.0)
        return reward + brevity * (reward if brevity > 0 else self.low_penalty)


def _last_question(items: str | list[dict[str, Any]]) -> str:
    if isinstance(items, str):
        return items
    asked = [item.get("content") for item in items if item.get("role") == "user"]
    content = (asked[-1] if asked else None) or ""
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)
