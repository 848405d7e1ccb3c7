"""vLLM's side of the rollout workload."""

import sys
from typing import Any

from harness.protocol import serve
from tasks import rollout, step


def main(source: str, zentorch: bool, **options: Any) -> dict[str, Any]:
    if not zentorch:
        sys.modules["zentorch"] = None  # vLLM uses it whenever it can be imported.
    from vllm import LLM, SamplingParams

    engine = LLM(
        source,
        skip_tokenizer_init=True,
        distributed_executor_backend="uni",
        enable_prefix_caching=True,
        max_model_len=step.PROMPT_TOKENS + step.SAMPLE_TOKENS,
        max_num_seqs=step.PROMPTS * step.SAMPLES,
        kv_cache_memory_bytes=2**28,  # Over twice what a round needs.
        **options,
    )
    sampling = SamplingParams(
        n=step.SAMPLES, max_tokens=step.SAMPLE_TOKENS, ignore_eos=True, detokenize=False
    )

    def sample(prompts: rollout.Tokens) -> rollout.Tokens:
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        groups = engine.generate(requests, sampling, use_tqdm=False)
        return [list(each.token_ids) for group in groups for each in group.outputs]

    return rollout.measure(source, sample)


if __name__ == "__main__":
    serve(main)
