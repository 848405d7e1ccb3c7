"""The GRPO step that every side takes. It needs nothing but a tokenizer."""

from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS = 2, 128
SAMPLES, SAMPLE_TOKENS = 8, 64
LEARNING_RATE = 1e-6
STEPS = 2  # The first warms up, and the last is timed.


def prompts(tokenizer: Any) -> list[str]:
    """Texts of exactly PROMPT_TOKENS tokens, enough for every step, with no common beginning."""
    texts = []
    for topic in ["Rivers", "Music", "Bread", "Stars"][: PROMPTS * STEPS]:
        text = f"{topic} are what this long story is about, and it goes on from day to day. " * 20
        texts.append(tokenizer.decode(tokenizer.encode(text)[:PROMPT_TOKENS]))
    return texts


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within a group, so that no sample can skip its backward pass."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
