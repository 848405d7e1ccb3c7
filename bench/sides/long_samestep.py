"""One run of the long workload: a step for each of the prompts' lengths."""

from typing import Any

from harness.protocol import serve
from tasks import training


def main(model: str, prompt_tokens: list[int], overrides: list[str]) -> dict[str, Any]:
    texts = [" day" * count for count in prompt_tokens]
    common = ["grpo.num_prompts_per_step=1", "data.shuffle=false", "env.python.num_workers=1"]
    with training.train(model, texts, [*common, *overrides]) as run:
        rows = run.metrics
    return {
        "seconds": sum(row["timing/train/total_step_time"] for row in rows),
        "steps": len(rows),
        "trained_tokens": sum(row["train/global_valid_toks"] for row in rows),
        "grad_norm": min(row["train/grad_norm"] for row in rows),
        "by_step": {
            name: [row[name] for row in rows]
            for name in ("train/mean_prompt_length", "train/global_valid_toks", "memory/peak_bytes")
        },
    }


if __name__ == "__main__":
    serve(main)
