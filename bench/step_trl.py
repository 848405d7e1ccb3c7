"""TRL's side of the step workload: step_trl.py RESULT DTYPE MICRO_BATCH. Runs among the peers."""

import sys
import tempfile
import time
from typing import Any

import torch
import workload
from datasets import Dataset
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
        return workload.reward(completion_ids)


def main(folder: str, dtype: str, micro_batch: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,  # No autocast: the weights' own type is the fastest form of either.
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=workload.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_steps=workload.STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.PROMPTS * workload.SAMPLES // micro_batch,
        num_generations=workload.SAMPLES,
        max_completion_length=workload.SAMPLE_TOKENS,
        generation_kwargs={"min_new_tokens": workload.SAMPLE_TOKENS},
        beta=0.0,
        loss_type="dapo",  # The mean over the batch's tokens.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = Clock()
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=getattr(torch, dtype)),
        args=config,
        processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"prompt": workload.prompts(tokenizer)}),
        reward_funcs=clock.reward,
        callbacks=[clock],
    )
    trainer.train()
    steps = [row for row in trainer.state.log_history if "grad_norm" in row]
    workload.report(
        seconds=clock.seconds,
        sampling_seconds=clock.sampling_seconds,
        steps=len(steps),
        tokens=float(steps[-1]["num_tokens"]) - float(steps[-2]["num_tokens"]),
        trained_tokens=clock.trained_tokens,
        grad_norm=float(steps[-1]["grad_norm"]),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, sys.argv[2], int(sys.argv[3]))
