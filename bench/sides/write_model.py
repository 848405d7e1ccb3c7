"""Writes a model of random BF16 weights, with SmolLM2's tokenizer."""

from typing import Any

import torch
from harness.protocol import serve
from tasks import step
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def main(folder: str, **shape: Any) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(step.MODEL)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape, **ids)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {}


if __name__ == "__main__":
    serve(main)
