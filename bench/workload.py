"""The step workload, which both sides import. It needs nothing but a tokenizer."""

import json
import resource
import sys
from pathlib import Path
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


def report(**figures: Any) -> None:
    """Writes a side's result to the file that the harness named."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    Path(sys.argv[1]).write_text(json.dumps({**figures, "peak_bytes": peak}))
