"""TRL's side of the step workloads."""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from harness.protocol import serve
from tasks import step
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    """A step runs from its first sample to the end of its optimizer update."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.began

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.sampling_seconds = time.perf_counter() - self.began
        self.trained_tokens = sum(map(len, completion_ids))
        return step.reward(completion_ids)


def configure(folder: str, autocast: bool, micro_batch: int) -> GRPOConfig:
    return GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=autocast,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=step.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_steps=step.STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=step.PROMPTS * step.SAMPLES // micro_batch,
        num_generations=step.SAMPLES,
        max_completion_length=step.SAMPLE_TOKENS,
        generation_kwargs={"min_new_tokens": step.SAMPLE_TOKENS},
        beta=0.0,
        loss_type="dapo",  # The mean over the batch's tokens.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main(model: str, dtype: str, autocast: bool, micro_batch: int, **loading: str) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(model)
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **loading)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=policy,
            args=configure(folder, autocast, micro_batch),
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"prompt": step.prompts(tokenizer)}),
            reward_funcs=clock.reward,
            callbacks=[clock],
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
