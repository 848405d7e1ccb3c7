"""Other tools' failures that take a whole run to rule out, and belong to no one part."""

import shutil

from tiny_models import edit_json, write_model


def test_fault_stopping_a_run_ends_samples_on_a_second_eos_id(new_workspace, models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    stops = {"config.json": range(0, 30), "generation_config.json": range(30, 60)}
    for name, ids in stops.items():
        edit_json(folder / name, eos_token_id=list(ids))
    work = new_workspace(folder)
    [metrics] = work.train("grpo.max_num_steps=1", "grpo.num_generations_per_prompt=16").metrics
    samples = [sample for group in work.log("rollouts.jsonl") for sample in group["samples"]]
    assert all(token >= 60 for sample in samples for token in sample["token_ids"][:-1])
    for ids in stops.values():
        assert {s["finish_reason"] for s in samples if s["token_ids"][-1] in ids[1:]} == {"stop"}
    truncated = [sample for sample in samples if sample["finish_reason"] == "length"]
    assert metrics["train/truncation_rate"] == len(truncated) / len(samples) < 0.5


# A process's peak only grows, so it needs one of its own.
SHORT_THEN_LONG = """
import json, sys, samestep
recipe, *overrides = sys.argv[1:]
lengths = (f"policy.generation.max_new_tokens={tokens}" for tokens in (4, 36))
print(json.dumps([samestep.train(recipe, [*overrides, length]).metrics[0] for length in lengths]))
"""


def test_fault_memory_no_tensor_holds_the_logits_of_every_position(
    new_workspace, run_script, tmp_path
):
    vocab = 60_000
    work = new_workspace(write_model(tmp_path, vocab_size=vocab, hidden_size=16))
    overrides = (
        *("grpo.max_num_steps=1", "grpo.num_generations_per_prompt=16"),
        *("policy.generation.ignore_eos=true", "policy.sequence_packing.train_mb_tokens=4096"),
        *("policy.logprob_chunk_size=64", "checkpointing.enabled=false"),
        "env.python.reward=rewards.py:even_ids",
    )
    short, long = run_script(SHORT_THEN_LONG, work.recipe, *overrides)
    positions = long["train/global_valid_toks"] - short["train/global_valid_toks"]
    assert positions == 2048 and long["train/grad_norm"] > 0
    assert long["memory/peak_bytes"] - short["memory/peak_bytes"] < 0.2 * 4 * vocab * positions
