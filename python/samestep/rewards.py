"""Reward functions to list beside your own, or to call from them."""

from collections.abc import Sequence
from typing import Any

# Imported here, so that a reward worker pays for SymPy as it starts and not against a deadline.
from math_verify.errors import TimeoutException

from samestep._environments.math.check import is_right
from samestep._environments.math.turns import Completion
from samestep._environments.rewards.answers import answer_text

__all__ = ["math"]


def math(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where a completion's final answer equals the reference mathematically, and otherwise 0.

    Completions are strings or message lists. A sample with no reference gets None. When the checker
    fails or gives up, this raises, because a 0 would teach the model that it was wrong.
    """
    return [
        None if reference in (None, "") else _check(reply, answer_text(reference))
        for reply, reference in zip(completions, answer, strict=True)
    ]


def _check(completion: Completion, reference: str) -> float:
    try:
        return float(is_right(completion, reference))
    except TimeoutException as error:  # A BaseException, which callers would not expect.
        raise TimeoutError(f"math-verify gave up on {str(completion)[-80:]!r}") from error
