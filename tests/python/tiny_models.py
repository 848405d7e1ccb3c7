"""Generated Hugging Face folders, written by transformers itself."""

import json

import torch
import transformers
from tiny_tokenizer import BOS, EOS, write_tokenizer

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
MAMBA = {
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 20,
    "chunk_size": 16,
    "head_dim": 24,
    "time_step_min": 1e-30,  # Some releases of transformers floor the time step at this.
}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 56,
    "routed_scaling_factor": 2.5,
}
# Between them: tied and untied heads, every bias, head norms, a head size of its own, and
# experts in each layout, with and without renormalised weights.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 40, "norm_topk_prob": True}),
    "qwen3_moe_stacked": (
        "qwen3_moe",
        {**EXPERTS, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
    "granite_moe": ("granitemoe", {**EXPERTS, **GRANITE_SCALES, "tie_word_embeddings": True}),
    "nemotron_nano_moe": (
        "nemotron_h",
        {**MAMBA, **NEMOTRON_EXPERTS, "hybrid_override_pattern": "MEM*E"},
    ),
    "nemotron_super_moe_stacked": (
        "nemotron_h",
        {**MAMBA, **NEMOTRON_EXPERTS, "hybrid_override_pattern": "M*E", "moe_latent_size": 24},
    ),
    "nemotron_dense": (
        "nemotron_h",
        {**MAMBA, "hybrid_override_pattern": "M-*M-", "use_bias": True, "mlp_bias": True},
    ),
}


def write_model(folder, family="llama", dtype=torch.float32, shard_size="5GB", **changes):
    model_type, extras = FAMILIES[family]
    settings = {
        "vocab_size": write_tokenizer(folder),
        "hidden_size": 64,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **(settings | extras | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Fresh biases are 0 and fresh norms 1, which would hide a kernel that skipped them.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.12)
            if name.endswith("dt_bias"):  # Time steps from 3e-4, with a long memory, to above 1.
                parameter.copy_(torch.linspace(-8, 1, len(parameter)))
            if name.endswith((".D", "conv1d.weight")):
                parameter.mul_(4)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not family.endswith("stacked")
    )
    return folder


def load_oracle(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def oracle_logprobs(model, ids):
    ids = torch.tensor(ids)
    logits = model(ids[None], use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def edit_json(path, remove=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | changes))
