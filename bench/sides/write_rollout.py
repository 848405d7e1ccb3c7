"""Writes the rollout's model, and its prompts as ids.

The folder has no tokenizer and names no end token, so that every sample runs to its full length.
"""

import json
from pathlib import Path
from typing import Any

import torch
from harness.protocol import serve
from tasks import step
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(folder: str, model: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer.encode(text) for text in step.prompts(tokenizer)]
    if {len(ids) for ids in prompts} != {step.PROMPT_TOKENS}:
        raise SystemExit(f"The prompts are not all of {step.PROMPT_TOKENS} tokens.")
    (Path(folder) / "prompts.json").write_text(json.dumps(prompts))
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    policy.config.eos_token_id = policy.generation_config.eos_token_id = None
    policy.save_pretrained(folder)
    return {}


if __name__ == "__main__":
    serve(main)
