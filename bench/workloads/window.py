"""The memory of one long sample, with Gemma 3's sliding windows and with none."""

from harness import figures, files
from harness.contest import Contest
from harness.side import Result, Side, expect

TOKENS = 8192
# Gemma 3 4B's heads and window, in layers that are otherwise tiny.
MODEL = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "intermediate_size": 64,
    "sliding_window": 1024,
    "vocab_size": 49152,
}


def measure(contest: Contest) -> Result:
    windowed = str(files.generated("model", **MODEL))
    full = str(files.generated("model", **MODEL, layer_types=["full_attention"] * 6))
    sides = [
        _side("one token", windowed, 1),
        _side("with windows", windowed, TOKENS),
        _side("without windows", full, TOKENS),
    ]
    return {"sides": figures.compare(contest.alternate(sides), {"seconds": "seconds"})}


def _side(name: str, model: str, tokens: int) -> Side:
    task = {"model": model, "tokens": tokens}
    return Side(f"Samestep, {name}", "sample_samestep", task=task, check=expect(tokens=tokens))
