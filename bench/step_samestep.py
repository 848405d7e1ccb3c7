"""Samestep's side of the step workload, as a user would run it."""

import json
import tempfile
from pathlib import Path

import workload
from transformers import AutoTokenizer

import samestep


def main(folder: Path) -> None:
    texts = workload.prompts(AutoTokenizer.from_pretrained(workload.MODEL))
    (folder / "rows.json").write_text(json.dumps([{"input": text} for text in texts]))
    recipe = {
        "policy": {
            "model_name": workload.MODEL,
            "tokenizer": {"chat_template": None},
            "lr": workload.LEARNING_RATE,
            "lr_schedule": "constant",
            "generation": {"max_new_tokens": workload.SAMPLE_TOKENS, "ignore_eos": True},
        },
        "grpo": {
            "num_prompts_per_step": workload.PROMPTS,
            "num_generations_per_prompt": workload.SAMPLES,
            "use_leave_one_out_baseline": False,  # As in TRL.
        },
        "loss_fn": {"reference_policy_kl_penalty": 0},
        "data": {"train": {"data_path": "rows.json"}, "default": {"env_name": "python"}},
        "checkpointing": {"enabled": False},
        "logger": {"log_dir": str(folder / "logs")},
    }
    (folder / "step.yaml").write_text(json.dumps(recipe))
    run = samestep.train(folder / "step.yaml", reward=workload.reward)
    last = run.metrics[-1]
    groups = map(json.loads, (run.log_dir / "rollouts.jsonl").read_text().splitlines())
    advantages = [sample["advantage"] for group in groups for sample in group["samples"]]
    if 0 in advantages:
        raise SystemExit("A sample had no advantage, and skipped its backward pass.")
    workload.report(
        seconds=last["timing/train/total_step_time"],
        sampling_seconds=last["timing/train/generation"],
        steps=last["step"],
        tokens=last["train/total_num_tokens"],
        trained_tokens=last["train/global_valid_toks"],
        grad_norm=last["train/grad_norm"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
