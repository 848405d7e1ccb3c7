"""Reward functions to list beside your own, or to call from them."""

import threading
from collections.abc import Sequence
from typing import Any

# Imported here, so that a reward worker pays for SymPy as it starts and not against a deadline.
import math_verify
from math_verify.errors import TimeoutException

from samestep._scoring.answers import answer_text, completion_text, plain_number

__all__ = ["math"]

_LATEX = math_verify.LatexExtractionConfig()
_PLAIN = math_verify.ExprExtractionConfig()
_ALARM_S = 5


def math(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where a completion's final answer equals the reference mathematically, and otherwise 0.

    Completions are strings or message lists. A sample with no reference gets None. When the checker
    fails or gives up, this raises, because a 0 would teach the model that it was wrong.
    """
    return [
        None if reference in (None, "") else _check(completion_text(reply), answer_text(reference))
        for reply, reference in zip(completions, answer, strict=True)
    ]


def _check(completion: str, reference: str) -> float:
    # math-verify times itself with SIGALRM, which only the main thread may set.
    alarm_s = _ALARM_S if threading.current_thread() is threading.main_thread() else None
    strictly = {"parsing_timeout": alarm_s, "raise_on_error": True}
    try:
        expected = math_verify.parse(f"\\boxed{{{reference}}}", [_LATEX], **strictly)
        if number := plain_number(reference):
            expected += math_verify.parse(f"\\boxed{{{number}}}", [_LATEX], **strictly)
        if not expected:
            raise ValueError(f"math-verify cannot read the reference answer {reference!r}")
        found = math_verify.parse(completion, [_PLAIN, _LATEX], **strictly)
        # Each list is an expression and then its text. Equal texts need no SymPy, so they go first.
        equal = math_verify.verify(
            expected[::-1], found[::-1], timeout_seconds=alarm_s, raise_on_error=True
        )
    except TimeoutException as error:  # A BaseException, which callers would not expect.
        raise TimeoutError(f"math-verify gave up on {completion[-80:]!r}") from error
    return float(equal)
