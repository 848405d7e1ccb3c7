"""Checks what the user's tools and environments return."""

import math
import reprlib
from typing import Any

# The engine's thread encodes the text, and every other episode would wait for a longer one.
_MAX_CHARACTERS = 1_000_000


class BadInterface(Exception):
    """The user's code broke the interface. The message says how, and has no traceback."""


def as_text(text: Any) -> str:
    if not isinstance(text, str):
        raise BadInterface(f"returned {reprlib.repr(text)} where text belongs")
    if len(text) > _MAX_CHARACTERS:
        raise BadInterface(f"returned {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
    return text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.


def as_reward(reward: Any) -> float:
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise BadInterface(f"returned the reward {reprlib.repr(reward)}, not a finite number")
    return float(reward)


def as_step(result: Any) -> tuple[str, float, bool]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise BadInterface(f"returned {reprlib.repr(result)}, not (observation, reward, done)")
    observation, reward, done = result
    reward = as_reward(reward)
    if done not in (True, False):
        raise BadInterface(f"returned {reprlib.repr(done)} for done, not True or False")
    return "" if done else as_text(observation), reward, bool(done)
