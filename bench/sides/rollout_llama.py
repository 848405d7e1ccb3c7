"""llama.cpp's side of the rollout workload, on its C API: the Python class has no batches."""

from typing import Any

import llama_cpp as llama
from harness import machine
from harness.protocol import serve
from tasks import rollout, step

SEQUENCES = step.PROMPTS * step.SAMPLES
Row = tuple[int, int, int, bool]  # Token, position, sequence, and whether it needs logits.


def open_context(path: str, flash_attention: bool, unified_cache: bool) -> Any:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_seq_max = SEQUENCES
    options.n_ctx = SEQUENCES * (step.PROMPT_TOKENS + step.SAMPLE_TOKENS)
    options.n_threads = options.n_threads_batch = machine.cores()
    options.flash_attn_type = int(flash_attention)
    # In one cache a group shares its prompt's cells. With one a sequence, they are copied.
    options.kv_unified = unified_cache
    context = model and llama.llama_init_from_model(model, options)
    if not context:
        raise SystemExit(f"llama.cpp could not open {path}.")
    return context


def make_sampler(seed: int) -> Any:
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(seed))
    return chain


class Engine:
    def __init__(self, context: Any) -> None:
        self.context = context
        self.batch = llama.llama_batch_init(step.PROMPTS * step.PROMPT_TOKENS, 0, 1)
        self.samplers = [make_sampler(seed) for seed in range(SEQUENCES)]

    def sample(self, prompts: rollout.Tokens) -> rollout.Tokens:
        self.prefill(prompts)
        ends = [(i // step.SAMPLES + 1) * step.PROMPT_TOKENS - 1 for i in range(SEQUENCES)]
        columns = [self.draw(ends)]
        for position in range(step.PROMPT_TOKENS, step.PROMPT_TOKENS + step.SAMPLE_TOKENS - 1):
            self.decode([(token, position, i, True) for i, token in enumerate(columns[-1])])
            columns.append(self.draw(list(range(SEQUENCES))))
        return [list(ids) for ids in zip(*columns, strict=True)]

    def prefill(self, prompts: rollout.Tokens) -> None:
        """Reads each prompt once, into the first sequence of its group."""
        memory = llama.llama_get_memory(self.context)
        llama.llama_memory_clear(memory, False)
        rows = [
            (token, position, group * step.SAMPLES, position == len(ids) - 1)
            for group, ids in enumerate(prompts)
            for position, token in enumerate(ids)
        ]
        self.decode(rows)
        for i in range(SEQUENCES):
            if i % step.SAMPLES:
                llama.llama_memory_seq_cp(memory, i - i % step.SAMPLES, i, -1, -1)

    def decode(self, rows: list[Row]) -> None:
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := llama.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}.")

    def draw(self, rows: list[int]) -> list[int]:
        """The softmax and the draw are llama.cpp's own, in C++."""
        pairs = zip(self.samplers, rows, strict=True)
        return [llama.llama_sampler_sample(sampler, self.context, row) for sampler, row in pairs]


def main(source: str, gguf: str, dtype: str, **options: bool) -> dict[str, Any]:
    engine = Engine(open_context(f"{gguf}/{dtype}.gguf", **options))
    return rollout.measure(source, engine.sample)


if __name__ == "__main__":
    serve(main)
