"""Samestep against itself, with ten times the samples a step, the steps, or the dataset."""

from harness import figures, files
from harness.contest import Contest
from harness.side import Result, Settings, Side, expect
from tasks import step

SMALL_MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
}
_BASE = {"prompts": 2, "steps": 5, "rows": 10_000, "sample_tokens": 32}
_GROWN = {"samples": "prompts", "steps": "steps", "dataset": "rows"}


def measure(contest: Contest) -> Result:
    base = _BASE | {"model": str(files.generated("model", **SMALL_MODEL))}
    sides = [_side("Samestep", base)] + [
        _side(f"Samestep, 10x the {name}", base | {key: 10 * base[key]})
        for name, key in _GROWN.items()
    ]
    # The whole run's fixed costs would hide steps that slow down, so both are shown.
    columns = {"seconds": "seconds in steps", "run_seconds": "with set-up"}
    return {"base": _BASE, "sides": figures.compare(contest.alternate(sides), columns)}


def _side(name: str, task: Settings) -> Side:
    tokens = task["steps"] * task["prompts"] * step.SAMPLES * task["sample_tokens"]
    return Side(name, "scale_samestep", task=task, check=expect(trained_tokens=tokens))
