"""The shape of the moe workload's layer, and its cases."""

EXPERTS, WIDTH, HIDDEN, TOP_K = 128, 384, 2048, 8
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "num_experts": EXPERTS,
    "moe_intermediate_size": WIDTH,
    "num_experts_per_tok": TOP_K,
    "norm_topk_prob": True,
}
TOKENS = (1, 16, 128, 1024)
FORWARD = [str(count) for count in TOKENS]
BACKWARD = f"{TOKENS[-1]}+backward"
SECONDS = 0.5  # For each case.


def tokens(case: str) -> int:
    return int(case.removesuffix("+backward"))
