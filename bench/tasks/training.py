"""A Samestep run of the step's recipe, as a user would start it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tasks import step

import samestep


@contextmanager
def train(model: str, prompts: Sequence[str], overrides: Sequence[str] = ()) -> Iterator[Any]:
    """Yields the finished run, whose logs last until the block ends."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.json").write_text(json.dumps([{"input": text} for text in prompts]))
        (folder / "step.yaml").write_text(json.dumps(_recipe(model, folder)))
        yield samestep.train(folder / "step.yaml", overrides, reward=step.reward)


def _recipe(model: str, folder: Path) -> dict[str, Any]:
    return {
        "policy": {
            "model_name": model,
            "tokenizer": {"chat_template": None},
            "lr": step.LEARNING_RATE,
            "lr_schedule": "constant",
            "generation": {"max_new_tokens": step.SAMPLE_TOKENS, "ignore_eos": True},
        },
        "grpo": {
            "num_prompts_per_step": step.PROMPTS,
            "num_generations_per_prompt": step.SAMPLES,
            "use_leave_one_out_baseline": False,  # As in TRL.
        },
        "loss_fn": {"reference_policy_kl_penalty": 0},
        "data": {"train": {"data_path": "rows.json"}, "default": {"env_name": "python"}},
        "checkpointing": {"enabled": False},
        "logger": {"log_dir": str(folder / "logs")},
    }
