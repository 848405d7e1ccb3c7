"""Trains SmolLM2-135M to answer a small reading question at once, and shows what changed."""

import argparse
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import task
import tiny_model

import samestep

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS = 1000, 200


def write_questions(folder: Path, ask: Callable[[random.Random], tuple[str, int]]) -> None:
    dice = random.Random(0)
    answers: dict[str, int] = {}  # By question, so that none is in both files.
    while len(answers) < TRAINING_ROWS + HELD_OUT_ROWS:
        answers.update([ask(dice)])
    lines = [json.dumps({"input": q, "output": answer}) + "\n" for q, answer in answers.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(lines[:TRAINING_ROWS]))
    (folder / "held_out.jsonl").write_text("".join(lines[TRAINING_ROWS:]))


def model_is_available() -> bool:
    try:
        samestep.Model(MODEL)
    except samestep.InputError as error:
        print(error)
        print("Training a tiny generated model instead, to repeat the last of four digits.")
        return False
    return True


def show_samples(run: samestep.Run) -> None:
    logged = (run.log_dir / "rollouts.jsonl").read_text().splitlines()
    for group in map(json.loads, (logged[0], logged[-1])):
        lines = group["prompt"].replace("<|im_end|>", "").splitlines()
        print(f"\nStep {group['step']}: {max(lines, key=len)}")
        for sample in group["samples"][:4]:
            print(f"  {'right' if sample['reward'] else 'wrong'}  {sample['text']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("results/demo"))
    arguments = parser.parse_args()

    real = model_is_available()
    folder = arguments.folder / f"{'smollm2' if real else 'tiny'}-seed-{arguments.seed}"
    write_questions(folder, task.who_has_how_many if real else task.last_digit)
    paths = {
        "data.train.data_path": "train.jsonl",
        "data.validation.data_path": "held_out.jsonl",
        "checkpointing.checkpoint_dir": "checkpoints",
        "logger.log_dir": "logs",
    }
    if not real:
        tiny_model.write(folder / "model")
        paths["policy.model_name"] = "model"
    overrides = [f"{key}='{folder / name}'" for key, name in paths.items()]
    recipe = HERE / ("demo.yaml" if real else "offline.yaml")
    run = samestep.train(recipe, [*overrides, f"grpo.seed={arguments.seed}"])

    show_samples(run)
    before, after = (run.metrics[i]["validation/accuracy"] for i in (0, -1))
    gap = max(row.get("train/max_logprob_gap", 0) for row in run.metrics)
    print(f"\nAccuracy on {HELD_OUT_ROWS} held-out questions: {before:.1%} -> {after:.1%}")
    print(f"Largest gap between the sampler's and the trainer's logprobs: {gap:g}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
