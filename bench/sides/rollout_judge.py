"""Scores how well each side's samples fit the model at temperature 1, in transformers' FP32.

A fair draw's logprob has a mean of minus the entropy. The score is the sum of the differences, in
standard deviations: far below 0 for another model, and above it for greedy or filtered sampling.
"""

from typing import Any

import torch
from harness.protocol import serve
from tasks import rollout, step
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def score(model: Any, sequences: rollout.Tokens) -> float:
    excess = variance = 0.0
    for ids in torch.tensor(sequences):
        logits = model(ids[None, :-1], logits_to_keep=step.SAMPLE_TOKENS).logits[0]
        logprobs = logits.log_softmax(-1)
        centred = logprobs - (logprobs.exp() * logprobs).sum(-1, keepdim=True)
        excess += float(centred.gather(1, ids[step.PROMPT_TOKENS :, None]).sum())
        variance += float((logprobs.exp() * centred.square()).sum())
    return excess / variance**0.5


def main(source: str, sequences: dict[str, rollout.Tokens]) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return {"scores": {side: score(model, each) for side, each in sequences.items()}}


if __name__ == "__main__":
    serve(main)
