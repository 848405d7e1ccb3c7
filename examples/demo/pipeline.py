"""Takes SmolLM2-135M through SFT and then GRPO, and separately distils SmolLM2-360M into it."""

import argparse
from pathlib import Path

import task
from run import HERE, write_questions

import samestep


def stage(recipe: str, folder: Path, *more: str) -> samestep.Run:
    paths = {
        "data.train.data_path": "train.jsonl",
        "data.validation.data_path": "held_out.jsonl",
        "checkpointing.checkpoint_dir": f"{recipe}/checkpoints",
        "logger.log_dir": f"{recipe}/logs",
    }
    overrides = [f"{key}='{folder / name}'" for key, name in paths.items()]
    return samestep.train(HERE / f"{recipe}.yaml", [*overrides, *more])


def course(run: samestep.Run, metric: str) -> str:
    return " -> ".join(f"{row[metric]:.3f}" for row in run.metrics if metric in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("results/pipeline"))
    folder = parser.parse_args().folder
    write_questions(folder, task.who_has_how_many)

    untrained = stage("demo", folder, "grpo.max_num_steps=0", "checkpointing.enabled=false")
    tuned = stage("sft", folder)
    reinforced = stage("demo", folder, f"policy.model_name='{tuned.checkpoint}'")
    distilled = stage("distillation", folder)

    print("\nOn held-out questions:")
    print(f"  Accuracy at the start: {course(untrained, 'validation/accuracy')}")
    print(f"  Loss over SFT: {course(tuned, 'validation/val_loss')}")
    print(f"  Accuracy after SFT, and after GRPO: {course(reinforced, 'validation/accuracy')}")
    print(f"  KL from the teacher over distillation: {course(distilled, 'validation/loss')}")


if __name__ == "__main__":
    main()
