"""Writes a Llama folder with tied BF16 weights as bf16.gguf and f16.gguf, without a vocabulary."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from harness.protocol import serve


def read_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """As FP32. The safetensors package would need torch to read BF16."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        bits = np.frombuffer(data[start + begin : start + end], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def pair_up(weight: np.ndarray, head_size: int) -> np.ndarray:
    """RoPE rotates a head's two halves in transformers, and its neighbouring pairs in llama.cpp."""
    order = np.arange(len(weight)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return weight[order.ravel()]


def describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def write(source: Path, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads((source / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, config)
    for name, weight in read_tensors(source / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = pair_up(weight, config["head_dim"])
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        renamed = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(renamed, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: str, source: str) -> dict[str, Any]:
    for kind in (gguf.GGMLQuantizationType.BF16, gguf.GGMLQuantizationType.F16):
        write(Path(source), Path(folder) / f"{kind.name.lower()}.gguf", kind)
    return {}


if __name__ == "__main__":
    serve(main)
