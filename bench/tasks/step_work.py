"""The least work in a step of a model with attention or the delta rule. A prompt counts once."""

from collections.abc import Mapping
from math import prod
from typing import Any

from tasks.step import Size

Config = Mapping[str, Any]


def layer_weights(config: Config, tokens: int = 1) -> int:
    """Those in the products of all layers that so many tokens use, under even routing."""
    widths = config["num_hidden_layers"] * _feed_forward_widths(config, tokens)
    return int(config["hidden_size"] * (widths + _mixer_widths(config)))


def head_weights(config: Config) -> int:
    return int(config["hidden_size"] * config["vocab_size"])


def forward_flops(config: Config, size: Size) -> int:
    return 2 * (_product_terms(config, size) + _attention_terms(config, size))


def prefill_flops(config: Config, size: Size) -> int:
    return forward_flops(config, size._replace(samples=1, sample_tokens=1))


def training_flops(config: Config, size: Size, frozen: bool) -> int:
    """Of one forward and one backward pass. Recomputation and LoRA's adapters do not count."""
    passes = 2 if frozen else 3  # A frozen weight has no gradient.
    return 2 * (passes * _product_terms(config, size) + 3 * _attention_terms(config, size))


def sampling_bytes(config: Config, size: Size) -> int:
    """The BF16 weights, keys and values that decoding reads, and the FP32 states it rewrites."""
    fed = size.sample_tokens - 1
    weights = layer_weights(config, size.prompts * size.samples) + head_weights(config)
    keys = size.prompts * (fed * size.prompt_tokens + size.samples * _sum_to(fed))
    cached = 2 * keys * _width_of(config, "num_key_value_heads")
    states = size.prompts * size.samples * fed * _state_values(config)
    return 2 * (weights * size.sample_tokens + cached) + 8 * states


def _mixer_widths(config: Config) -> int:
    queries = _width_of(config, "num_attention_heads")
    widths = 2 * queries + 2 * _width_of(config, "num_key_value_heads")
    if not (layers := _delta_layers(config)):
        return widths
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * (3 * config["linear_value_head_dim"] + 2)
    return int(widths + queries + layers * (2 * keys + values))  # Qwen3.5's attention has a gate.


def _feed_forward_widths(config: Config, tokens: int) -> float:
    if not (experts := config.get("num_experts") or config.get("num_local_experts")):
        return 3 * config["intermediate_size"]
    used = experts * (1 - (1 - config["num_experts_per_tok"] / experts) ** tokens)
    return experts + 3 * used * config["moe_intermediate_size"]


def _product_terms(config: Config, size: Size) -> int:
    fed = size.sample_tokens - 1  # A sample's last token is only a label.
    rows = size.prompt_tokens + size.samples * fed
    scored = size.samples * size.sample_tokens
    return size.prompts * (layer_weights(config) * rows + head_weights(config) * scored)


def _attention_terms(config: Config, size: Size) -> int:
    fed = size.sample_tokens - 1
    keys = _sum_to(size.prompt_tokens) + size.samples * (fed * size.prompt_tokens + _sum_to(fed))
    rows = size.prompt_tokens + size.samples * fed
    attention = 2 * keys * _width_of(config, "num_attention_heads")
    return size.prompts * (attention + 3 * rows * _state_values(config))


def _delta_layers(config: Config) -> int:
    return int((config.get("layer_types") or []).count("linear_attention"))


def _state_values(config: Config) -> int:
    shape = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
    return _delta_layers(config) * int(prod(config.get(name, 0) for name in shape))


def _width_of(config: Config, heads: str) -> int:
    layers = config["num_hidden_layers"] - _delta_layers(config)
    return int(layers * config[heads] * config["head_dim"])


def _sum_to(count: int) -> int:
    return count * (count + 1) // 2
