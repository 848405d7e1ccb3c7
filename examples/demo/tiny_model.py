"""Writes a one-layer Llama with random weights, whose vocabulary is the ten digits."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH, VOCAB = 64, 10


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({str(digit): digit for digit in range(VOCAB)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))

    projections = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    rows = {f"model.layers.0.{name}_proj": WIDTH for name in projections}
    rows |= {"model.embed_tokens": VOCAB, "lm_head": VOCAB}
    dice = np.random.default_rng(0)
    tensors = {name: dice.normal(0, 0.02, (count, WIDTH)) for name, count in rows.items()}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}"] = np.ones(WIDTH)
    weights = {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors")
