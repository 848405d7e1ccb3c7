"""`samestep plan` and then `samestep train`, each in a process of its own."""

import json
import random
import sys
from typing import Any

from harness import process
from harness.protocol import serve
from tasks import step, training

_PHASES = {
    "sampling": "generation",
    "logprobs": "policy_and_reference_logprobs",
    "training": "policy_training",
    "refit": "prepare_for_generation/total",
}


def main(model: str, prompts: int, prompt_tokens: int, overrides: list[str]) -> dict[str, Any]:
    dice = random.Random(0)
    texts = [training.random_text(dice, prompt_tokens) for _ in range(prompts * step.STEPS)]
    overrides = [
        f"grpo.num_prompts_per_step={prompts}",
        f"env.python.reward={step.__file__}:reward",
        *("env.python.num_workers=1", "cluster.device=cpu", *overrides),
    ]
    with training.recipe(model, texts) as recipe:
        command = [sys.executable, "-m", "samestep"]
        plan = json.loads(process.run([*command, "plan", recipe, *overrides, "--json"]))
        process.run([*command, "train", recipe, *overrides])
        (log,) = recipe.parent.glob("logs/*/metrics.jsonl")
        rows = [json.loads(line) for line in log.read_text().splitlines()]
    role = max(plan["roles"].values(), key=lambda role: role["peak_bytes"])
    return {
        "steps": len(rows),
        "grad_norm": min(row["train/grad_norm"] for row in rows),
        "measured": rows[-1]["memory/peak_bytes"],
        "predicted": plan["peak_bytes_per_rank"],
        "seconds": rows[-1]["timing/train/total_step_time"],
        "phase_seconds": {name: rows[-1][f"timing/train/{key}"] for name, key in _PHASES.items()},
        "predicted_time": plan["predicted_step_time"],
        "parts": role["phases"][role["peak_phase"]],
    }


if __name__ == "__main__":
    serve(main)
