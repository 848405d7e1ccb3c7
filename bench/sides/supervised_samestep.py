"""Samestep's side of `sft` and `dpo`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.protocol import serve
from tasks import step, supervised

import samestep


def main(objective: str) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        recipe = {
            objective: {"reference_policy_kl_penalty": supervised.BETA}
            if objective == "dpo"
            else {},
            "policy": {
                "model_name": step.MODEL,
                "lr": step.LEARNING_RATE,
                "lr_schedule": "constant",
                "train_global_batch_size": supervised.ROWS[objective],
            },
            "data": {"train": {"data_path": "rows.json"}, "shuffle": False},
            "checkpointing": {"enabled": False, "checkpoint_dir": str(folder / "results")},
            "logger": {"log_dir": str(folder / "logs")},
        }
        (folder / "rows.json").write_text(json.dumps(supervised.rows(objective)))
        (folder / "step.yaml").write_text(json.dumps(recipe))
        last = samestep.train(folder / "step.yaml").metrics[-1]
    return {
        "seconds": last["timing/train/total_step_time"],
        "steps": last["step"],
        "tokens": last["train/total_num_tokens"],
        "loss": last["train/loss"],
        "grad_norm": last["train/grad_norm"],
    }


if __name__ == "__main__":
    serve(main)
