"""One size of the scale workload."""

import time
from typing import Any

from harness.protocol import serve
from tasks import training


def main(model: str, prompts: int, steps: int, rows: int, sample_tokens: int) -> dict[str, Any]:
    texts = [f"Story {row:07} is about rivers, and goes on from day to day." for row in range(rows)]
    overrides = [
        f"grpo.num_prompts_per_step={prompts}",
        f"grpo.max_num_steps={steps}",
        f"policy.generation.max_new_tokens={sample_tokens}",
        "env.python.num_workers=1",  # Starting more would add a constant to every time.
    ]
    began = time.perf_counter()
    with training.train(model, texts, overrides) as run:
        whole = time.perf_counter() - began
    return {
        "seconds": sum(row["timing/train/total_step_time"] for row in run.metrics),
        "run_seconds": whole,
        "trained_tokens": sum(row["train/global_valid_toks"] for row in run.metrics),
        "grad_norm": min(row["train/grad_norm"] for row in run.metrics),
    }


if __name__ == "__main__":
    serve(main)
