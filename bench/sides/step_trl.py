"""TRL's side of the step workloads."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from harness.protocol import serve
from tasks import step
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    """A step runs from its first sample to the end of its optimizer update."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.began

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.sampling_seconds = now() - self.began
        self.trained_tokens = sum(map(len, completion_ids))
        return step.reward(completion_ids)


def trainer_settings(folder: str, autocast: bool, micro_batch: int, batch: int) -> dict[str, Any]:
    """For any of TRL's trainers."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": autocast,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": step.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.01,
        "max_steps": step.STEPS,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def configure(
    folder: str, autocast: bool, micro_batch: int, size: step.Size, options: dict[str, Any]
) -> GRPOConfig:
    defaults = trainer_settings(folder, autocast, micro_batch, size.prompts * size.samples) | {
        "num_generations": size.samples,
        "max_completion_length": size.sample_tokens,
        "generation_kwargs": {"min_new_tokens": size.sample_tokens},
        "beta": 0.0,
        "loss_type": "dapo",  # The mean over the batch's tokens.
    }
    return GRPOConfig(**(defaults | options))


def adapters(rank: int) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def main(
    model: str,
    dtype: str,
    autocast: bool,
    micro_batch: int,
    size: Sequence[int] = step.SIZE,
    lora_rank: int = 0,
    **settings: Any,
) -> dict:
    """Those of `settings` that GRPOConfig has go to it, and the others to `from_pretrained`."""
    size = step.Size(*size)
    options = {key: settings[key] for key in settings.keys() & GRPOConfig.__dataclass_fields__}
    loading = {key: settings[key] for key in settings.keys() - options}
    tokenizer = AutoTokenizer.from_pretrained(model)
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **loading)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=policy,
            args=configure(folder, autocast, micro_batch, size, options),
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"prompt": step.prompts(tokenizer, size)}),
            reward_funcs=clock.reward,
            callbacks=[clock],
            peft_config=adapters(lora_rank) if lora_rank else None,
        )
        trainer.train()
    steps = [row for row in trainer.state.log_history if "grad_norm" in row]
    return {
        "seconds": clock.seconds,
        "sampling_seconds": clock.sampling_seconds,
        "steps": len(steps),
        "tokens": float(steps[-1]["num_tokens"]) - float(steps[-2]["num_tokens"]),
        "trained_tokens": clock.trained_tokens,
        "grad_norm": float(steps[-1]["grad_norm"]),
    }


if __name__ == "__main__":
    serve(main)
