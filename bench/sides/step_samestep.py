"""Samestep's side of the step workloads."""

import json
from collections.abc import Sequence
from typing import Any

from harness.protocol import serve
from tasks import step, training
from transformers import AutoTokenizer


def main(model: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    prompts = step.prompts(AutoTokenizer.from_pretrained(model))
    with training.train(model, prompts, overrides) as run:
        groups = map(json.loads, (run.log_dir / "rollouts.jsonl").read_text().splitlines())
    if 0 in [sample["advantage"] for group in groups for sample in group["samples"]]:
        raise SystemExit("A sample had no advantage, and skipped its backward pass.")
    last = run.metrics[-1]
    return {
        "seconds": last["timing/train/total_step_time"],
        "sampling_seconds": last["timing/train/generation"],
        "steps": last["step"],
        "tokens": last["train/total_num_tokens"],
        "trained_tokens": last["train/global_valid_toks"],
        "grad_norm": last["train/grad_norm"],
    }


if __name__ == "__main__":
    serve(main)
