"""The configs of published models that are too large to load."""


def attention(layers, hidden, heads, kv_heads, head_dim, vocab):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return sizes | heads


def nemotron(pattern, hidden, mamba_heads, experts, chosen, width, shared, **more):
    return {
        "model_type": "nemotron_h",
        **attention(len(pattern), hidden, 32, 2, 128, 131072),
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": 64,
        "n_routed_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "moe_shared_expert_intermediate_size": shared,
        **more,
    }


NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
SUPER = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
TIED = {"tie_word_embeddings": True}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    **attention(48, 2048, 32, 4, 128, 151936),
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
# By a part of the model's name: the billions of parameters in that name, and its shape.
MODELS = {
    "Llama-3.2-1B": (
        1.2,
        {
            "model_type": "llama",
            "intermediate_size": 8192,
            **attention(16, 2048, 32, 8, 64, 128256),
            **TIED,
        },
    ),
    "Qwen2.5-Math-1.5B": (
        1.5,
        {
            "model_type": "qwen2",
            "intermediate_size": 8960,
            **attention(28, 1536, 12, 2, 128, 151936),
            **TIED,
        },
    ),
    "Qwen3-30B-A3B": (30, QWEN3_30B),
    "Nano-30B": (30, nemotron(NANO, 2688, 64, 128, 6, 1856, 3712)),
    "Super-120B": (120, nemotron(SUPER, 4096, 128, 512, 22, 2688, 5376, moe_latent_size=1024)),
}
