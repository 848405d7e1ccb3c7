"""The side of transformers in the rollout workload."""

from functools import partial
from typing import Any

import torch
from harness.protocol import serve
from tasks import rollout, step
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def sample(model: Any, prompts: rollout.Tokens) -> rollout.Tokens:
    # With num_return_sequences, generate() would read each prompt once for every sample.
    cache = model.model(torch.tensor(prompts)[:, :-1], use_cache=True).past_key_values
    cache.batch_repeat_interleave(step.SAMPLES)
    ids = torch.tensor(prompts).repeat_interleave(step.SAMPLES, 0)
    sequences = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        do_sample=True,
        top_k=0,
        max_new_tokens=step.SAMPLE_TOKENS,
    )
    return sequences[:, step.PROMPT_TOKENS :].tolist()


def main(source: str, dtype: str, attention: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=getattr(torch, dtype), attn_implementation=attention
    )
    return rollout.measure(source, partial(sample, model))


if __name__ == "__main__":
    serve(main)
