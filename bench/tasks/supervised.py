"""The rows of the `sft` and `dpo` steps. Every step has the same lengths, of 64 to 1,024 tokens."""

import random
from typing import Any

from tasks import step

ROWS = {"sft": 16, "dpo": 8}  # In a step.
BETA = 0.1
_TEMPLATE_TOKENS = 32  # SmolLM2's system prompt and tags.
_WORDS = "the", "of", "and", "to", "in", "is", "it", "on", "as", "at", "be"


def rows(objective: str) -> list[dict[str, Any]]:
    """Lengths are evenly spread in their logarithm, and a third of a row's text is its question."""
    dice, count = random.Random(0), ROWS[objective]

    def message(role: str, tokens: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(dice.choices(_WORDS, k=tokens))}]

    def row(length: int) -> dict[str, Any]:
        asked = (length - _TEMPLATE_TOKENS) // 3
        replies = ["completion"] if objective == "sft" else ["chosen", "rejected"]
        reply = length - _TEMPLATE_TOKENS - asked
        return {"prompt": message("user", asked)} | {
            x: message("assistant", reply) for x in replies
        }

    lengths = [round(64 * 16 ** (index / (count - 1))) for index in range(count)]
    dice.shuffle(lengths)
    return [row(length) for _ in range(step.STEPS) for length in lengths]
