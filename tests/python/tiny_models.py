"""Generated Hugging Face folders, written by transformers itself."""

import json
import shutil
from copy import deepcopy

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
DELTA_NET = {
    "head_dim": 24,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 36,
    "linear_value_head_dim": 34,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 1]},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
# The window is shorter than any test's prompts, and the second layer sees all.
WINDOWS = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": YARN,
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
GEMMA4 = {
    "sliding_window": 5,
    "head_dim": 24,
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 500.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
GEMMA4_E = {
    "num_hidden_layers": 4,
    "layer_types": 2 * WINDOWS["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 263,
}
GEMMA4_MOE = {
    "layer_types": WINDOWS["layer_types"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 28,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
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
    "qwen3_5": ("qwen3_5_text", {**DELTA_NET, "tie_word_embeddings": True}),
    "qwen3_5_moe_stacked": (
        "qwen3_5_moe_text",
        {
            **DELTA_NET,
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "shared_expert_intermediate_size": 56,
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 24}),
    "olmo3": ("olmo3", {**WINDOWS, "attention_bias": True}),
    "gemma3": ("gemma3_text", {**WINDOWS, "head_dim": 24, "query_pre_attn_scalar": 30}),
    "gemma4": ("gemma4_text", GEMMA4 | GEMMA4_E),
    "gemma4_moe_stacked": ("gemma4_text", GEMMA4 | GEMMA4_MOE),
    "gpt_oss_moe_stacked": (
        "gpt_oss",
        {
            **EXPERTS,
            "head_dim": 24,
            "intermediate_size": 40,
            "sliding_window": 5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "deepseek_moe": ("deepseek_v3", DEEPSEEK),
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


def every_expert(family):
    """The changes with which a token takes all experts, so that rounding cannot choose another."""
    if family.startswith("gemma4"):
        return {"top_k_experts": 6}
    return {"num_experts_per_tok": 6} | ({"topk_group": 3} if family == "deepseek_moe" else {})


def write_model(folder, family="llama", dtype=torch.float32, shard_size="5GB", **changes):
    model_type, extras = FAMILIES[family]
    model_type = changes.pop("model_type", model_type)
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
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings | extras | changes))
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not family.endswith("stacked")
    )
    return folder


@torch.no_grad()
def randomise(model):
    """Fresh biases are 0 and fresh norms 1, which would hide a kernel that skipped them."""
    around_0 = model.config.model_type.startswith(
        ("qwen3_5", "gemma3")
    )  # Most of their norms add 1.
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and (not around_0 or "linear_attn" in name)
        parameter.normal_(1.0 if is_gain or name.endswith("scale") else 0.0, 0.12)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter.mul_(0.2)  # Nothing else scales its scores.
        if name.endswith("sinks"):
            parameter.mul_(10)
        if name.endswith("gate_up_proj_bias"):  # Beyond each of the clamps.
            parameter[:, :4] += torch.tensor([7.5, 7.5, 0, -7.5])
        if name.endswith("router.proj.weight"):  # Its input is small.
            parameter.mul_(8)
        if name.endswith("dt_bias"):  # Time steps from 3e-4, with a long memory, to above 1.
            parameter.copy_(torch.linspace(-8, 1, len(parameter)))
        if name.endswith((".D", "conv1d.weight")):
            parameter.mul_(4)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
        if name.endswith("layer_scalar"):
            buffer.normal_(0.8, 0.1)
    return model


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


def copy_with(source, target, **changes):
    edit_json(shutil.copytree(source, target) / "config.json", **changes)
    return target
