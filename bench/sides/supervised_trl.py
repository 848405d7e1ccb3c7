"""TRL's side of `sft` and `dpo`."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from harness.protocol import serve
from sides.step_trl import Clock, trainer_settings
from tasks import step, supervised
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


def main(objective: str, dtype: str, micro_batch: int, **options: Any) -> dict[str, Any]:
    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(step.MODEL, dtype=getattr(torch, dtype))

    clock = Clock()
    given = {
        "model": load(),
        "processing_class": AutoTokenizer.from_pretrained(step.MODEL),
        "train_dataset": Dataset.from_list(supervised.rows(objective)),
        "callbacks": [clock],
    }
    with tempfile.TemporaryDirectory() as folder:
        options |= trainer_settings(folder, False, micro_batch, supervised.ROWS[objective])
        options |= {"max_length": None, "train_sampling_strategy": "sequential"}
        if objective == "sft":
            trainer: Any = SFTTrainer(args=SFTConfig(**options), **given)
        else:
            config = DPOConfig(**options, beta=supervised.BETA)
            trainer = DPOTrainer(args=config, ref_model=load(), **given)
        trainer.train()
    *_, before, last = steps = [row for row in trainer.state.log_history if "grad_norm" in row]
    return {
        "seconds": clock.seconds,
        "steps": len(steps),
        "tokens": float(last["num_tokens"]) - float(before["num_tokens"]),
        "loss": float(last["loss"]),
        "grad_norm": float(last["grad_norm"]),
    }


if __name__ == "__main__":
    serve(main)
