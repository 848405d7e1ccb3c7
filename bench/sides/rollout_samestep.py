"""Samestep's side of the rollout workload."""

from typing import Any

from harness.protocol import serve
from tasks import rollout, step

import samestep


def main(source: str) -> dict[str, Any]:
    model = samestep.Model(source)

    def sample(prompts: rollout.Tokens) -> rollout.Tokens:
        groups = model.generate(prompts, n=step.SAMPLES, max_new_tokens=step.SAMPLE_TOKENS)
        return [each.token_ids for group in groups for each in group]

    return rollout.measure(source, sample)


if __name__ == "__main__":
    serve(main)
