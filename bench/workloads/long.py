"""Peak memory with long samples and a large vocabulary: by chunk size, and over many steps."""

import random

from harness import figures, files
from harness.contest import Contest
from harness.side import Result, Side, expect
from workloads.scale import SMALL_MODEL

VOCABULARY, LONGEST, STEPS = 151_936, 4096, 50


def measure(contest: Contest) -> Result:
    model = str(files.generated("model", **SMALL_MODEL | {"vocab_size": VOCABULARY}))
    chunked = contest.alternate([_chunked(model, size) for size in (64, 256, 1024)])
    varying = _varying(model)
    by_step = contest.alternate([varying], repeats=1)[varying.name][0]["by_step"]
    sides = figures.compare(chunked, {"seconds": "seconds"})
    prompts, generated, peaks = by_step.values()
    rows = [
        [str(i + 1), f"{prompts[i]:.0f}", f"{generated[i]:.0f}", f"{peaks[i] / 1e9:.3f}"]
        for i in (0, 1, 4, *range(9, STEPS, 10))
    ]
    figures.print_table(["step", "prompt tokens", "generated tokens", "peak GB"], rows)
    growth = peaks[-1] / peaks[4]
    print(f"From step 5 to step {STEPS}, peak memory grew {growth:.3f}x.")
    return {"sides": sides, "by_step": by_step, "growth_after_step_5": growth}


def _chunked(model: str, size: int) -> Side:
    samples, prompt = 2, 16
    overrides = [f"policy.logprob_chunk_size={size}", *_lengths(samples, prompt, LONGEST)]
    task = {"model": model, "prompt_tokens": [prompt], "overrides": overrides}
    check = expect(trained_tokens=samples * LONGEST)
    return Side(f"Samestep, chunks of {size}", "long_samestep", task=task, check=check)


def _varying(model: str) -> Side:
    """The first prompt is the longest. Samples stop at random, and a quarter reach their limit."""
    limit, dice = 256, random.Random(0)
    longest = LONGEST - limit
    prompts = [longest, *(dice.randint(16, longest) for _ in range(STEPS - 1))]
    overrides = [
        *_lengths(4, longest, limit),
        "policy.generation.ignore_eos=false",
        f"policy.generation.stop_token_ids={list(range(0, VOCABULARY, 192))}",
    ]
    task = {"model": model, "prompt_tokens": prompts, "overrides": overrides}
    return Side("Samestep, varying lengths", "long_samestep", task=task, check=expect(steps=STEPS))


def _lengths(samples: int, prompt: int, generated: int) -> list[str]:
    return [
        f"grpo.num_generations_per_prompt={samples}",
        f"policy.max_total_sequence_length={prompt + generated}",
        f"policy.generation.max_new_tokens={generated}",
    ]
