"""Quantised rollouts: the sampler's 8-bit format, and which matrices stay in BF16."""

import re
from typing import Any

from samestep._recipe.backends import MCORE, VLLM_CFG
from samestep._recipe.rules import lacking
from samestep._recipe.settings import Settings

_SECTION = "policy.generation.quantisation"
_PATTERNS = f"{VLLM_CFG}.quantization_ignore_patterns"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def select(s: Settings) -> None:
    s.learn(quantisation=_format(s) is not None)


def settings(s: Settings) -> dict[str, Any]:
    patterns = [fragment for pattern in s[_PATTERNS] or [] for fragment in _fragments(s, pattern)]
    return {
        "format": _format(s),
        "keep_bf16": (s[f"{_SECTION}.keep_bf16"] or []) + patterns,
        "first_layers_in_bf16": s[f"{_SECTION}.first_layers_in_bf16"] or 0,
        "last_layers_in_bf16": s[f"{_SECTION}.last_layers_in_bf16"] or 0,
    }


def identity(s: Settings) -> dict[str, Any]:
    """Uses the backend-neutral keys, since a resumed run may change its backend."""
    return {f"{_SECTION}.{name}": value for name, value in settings(s).items()}


def _fragments(s: Settings, pattern: str) -> list[str]:
    """The fragments of tensors' names that stand for a pattern of vLLM's module names."""
    pattern = pattern.strip()
    # A wildcard pattern matches a module's whole name, which in a tensor's is followed by a dot.
    ending = "." if "*" in pattern and not pattern.endswith("*") else ""
    # Checkpoints do not all call their root `model`.
    fragment = re.sub(r"^model(\.layers\.\*|(?=\.layers\.))", "", pattern).strip("*") + ending
    if not fragment or re.search(r"[*?\[]", fragment):
        remedy = f"give fragments of names as {_SECTION}.keep_bf16"
        raise s.error(_PATTERNS, f"{pattern!r} {lacking('a wildcard inside a name', remedy)}")
    fused = next((name for name in _FUSED if name in fragment), None)
    return [fragment.replace(fused, part) for part in _FUSED[fused]] if fused else [fragment]


def _format(s: Settings) -> str | None:
    if s[f"{VLLM_CFG}.precision"] == "fp8":
        return "mxfp8" if s[f"{VLLM_CFG}.is_mx"] else "fp8"
    if s[f"{MCORE}.fp8_cfg.enabled"]:
        return "mxfp8" if s[f"{MCORE}.fp8_cfg.fp8_recipe"] == "mxfp8" else "fp8"
    return s[f"{_SECTION}.format"] or None
