"""A run over local ranks, with every step's metrics."""

import random
from typing import Any

from harness.protocol import serve
from tasks import training


def main(model: str, prompts: int, overrides: list[str]) -> dict[str, Any]:
    dice = random.Random(0)
    texts = [training.random_text(dice, dice.randint(16, 48)) for _ in range(prompts)]
    with training.train(model, texts, ["env.python.num_workers=1", *overrides]) as run:
        rows = run.metrics
    return {
        "steps": len(rows),
        "grad_norm": min(row["train/grad_norm"] for row in rows),
        "rows": rows,
    }


if __name__ == "__main__":
    serve(main)
