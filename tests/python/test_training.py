"""Runs of tiny models, through the Python API."""

import json
import re
import shutil

import pytest
import torch
from launches import command
from safetensors.torch import load_file
from tiny_models import FAMILIES, load_oracle, oracle_logprobs, write_model
from tiny_tokenizer import EOS
from transformers import AutoTokenizer
from workspace import series

import samestep

FILTERS = [f"policy.generation.{key}" for key in ("temperature=0.8", "top_p=0.9", "top_k=50")]
VALIDATE = ["data.train.split_validation_size=0.25", "grpo.val_period=2"]


def samples_of(work):
    return [sample for group in work.log("rollouts.jsonl") for sample in group["samples"]]


@pytest.mark.parametrize("family", FAMILIES)
def test_fault_logprobs_a_run_learns_with_no_gap_under_top_p_and_top_k(
    new_workspace, models, family
):
    small_cache = ["policy.generation.cache_tokens=128", "policy.generation.max_batch_tokens=7"]
    steps = 55 if family.startswith("qwen3_5") else 25  # From random weights it learns slowly.
    run = new_workspace(models(family)).train(f"grpo.max_num_steps={steps}", *FILTERS, *small_cache)
    rewards = series(run.metrics, "train/reward")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3
    assert series(run.metrics, "train/max_logprob_gap") == [0] * steps
    assert series(run.metrics, "train/token_mult_prob_error") == [1] * steps
    assert series(run.metrics, "train/probs_ratio") == [1] * steps


def test_the_gap_is_measured_and_not_assumed(work, monkeypatch):
    monkeypatch.setenv("SAMESTEP_KERNELS", "portable")  # ATen's rounding depends on the batch.
    assert (
        0
        < max(series(work.train("policy.precision=float32").metrics, "train/max_logprob_gap"))
        < 1e-4
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_fault_weights_the_export_is_the_rounded_masters_and_stays_tied(work, precision):
    run = work.train(f"policy.precision={precision}")
    folder, dtype = run.checkpoint / "model", getattr(torch, precision)
    exported = load_file(folder / "model.safetensors")
    assert exported.keys() == work.state().keys()
    assert all(exported[name].equal(master.to(dtype)) for name, master in work.state().items())

    oracle = load_oracle(folder, "auto")
    assert oracle.dtype == dtype
    assert oracle.lm_head.weight is oracle.model.embed_tokens.weight
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "hi"}]
    )
    [ours] = samestep.Model(folder, "float32").logprobs([ids["input_ids"]])
    assert torch.tensor(ours).allclose(
        oracle_logprobs(load_oracle(folder), ids["input_ids"]), atol=1e-4
    )


def test_fault_stopping_a_final_eos_that_is_also_the_pad_is_trained(work):
    run = work.train(
        "grpo.max_num_steps=1",
        "grpo.num_generations_per_prompt=64",
        "policy.generation.max_new_tokens=40",
        "policy.generation.temperature=5",
    )
    samples = samples_of(work)
    ended = [sample for sample in samples if sample["token_ids"][-1] == EOS]
    assert ended
    assert all(sample["finish_reason"] == "stop" for sample in ended)
    assert run.metrics[0]["train/global_valid_toks"] == sum(len(s["token_ids"]) for s in samples)
    assert run.metrics[0]["train/truncation_rate"] == 1 - len(ended) / len(samples)


def test_stop_strings_end_samples_and_ignore_eos_overrides_them(new_workspace):
    stops = "policy.generation.stop_strings=[a,b,c,d,e,f,g,h,i,j,k,l,m]"
    (work := new_workspace()).train(stops)
    stopped = [s for s in samples_of(work) if set(s["text"]) & set("abcdefghijklm")]
    assert stopped
    assert all(s["finish_reason"] == "stop" and s["text"][-1] in "abcdefghijklm" for s in stopped)
    assert not any(set(s["text"][:-1]) & set("abcdefghijklm") for s in stopped)

    (work := new_workspace()).train(stops, "policy.generation.ignore_eos=true")
    assert {len(sample["token_ids"]) for sample in samples_of(work)} == {8}


def test_fault_length_overlong_prompts_are_skipped_and_samples_fit(work, capsys):
    with (work.folder / "rows.jsonl").open("a") as rows:
        rows.write(json.dumps({"input": "x" * 500, "output": "0"}) + "\n")
    work.train("policy.max_total_sequence_length=16", "grpo.max_num_steps=17")
    assert "Skipped 1 of 65" in capsys.readouterr().err
    groups = work.log("rollouts.jsonl")
    assert (
        max(len(g["prompt_ids"]) + len(s["token_ids"]) for g in groups for s in g["samples"]) == 16
    )


def test_an_epoch_uses_each_prompt_once_and_ends_the_run(work):
    run = work.train("grpo.max_num_epochs=1", "grpo.max_num_steps=1000")
    assert sorted(group["row"] for group in work.log("rollouts.jsonl")) == list(range(64))
    assert (run.finished, run.checkpoint.name) == (True, "step_16")


def test_the_learning_rate_is_torchs_and_advances_once_a_rollout(work):
    run = work.train("~policy.lr_schedule", "policy.train_global_batch_size=8")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 50)
    for rate in series(run.metrics, "train/lr"):
        assert rate == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert len(run.metrics) == 3


def test_validation_runs_when_due_and_leaves_training_alone(new_workspace):
    work, plain = new_workspace(), new_workspace()
    run = work.train(*VALIDATE, "grpo.val_at_start=true", "grpo.val_at_end=true")
    assert [row["step"] for row in run.metrics if "validation/accuracy" in row] == [0, 2, 3]
    assert 0 < run.metrics[0]["validation/accuracy"] < 1
    plain.train(*VALIDATE, "grpo.val_period=0")
    assert work.state_bytes() == plain.state_bytes()


def test_early_stopping_saves_and_stays_stopped(work):
    stop = ["grpo.stop_at_validation_metric=accuracy", "grpo.stop_at_validation_threshold=0.6"]
    run = work.train(*VALIDATE, *stop, "grpo.max_num_steps=60")
    *earlier, last = series(run.metrics, "validation/accuracy")
    assert max(earlier) < 0.6 <= last
    assert run.checkpoint.name == f"step_{run.metrics[-1]['step']}"
    assert work.train(*VALIDATE, *stop, "grpo.max_num_steps=60").metrics == run.metrics


def test_dynamic_sampling_trains_on_whole_groups_whose_rewards_differ(work):
    run = work.train("grpo.use_dynamic_sampling=true", "env.python.reward=rewards.py:first_is_low")
    groups = work.log("rollouts.jsonl")
    assert len(groups) == 12
    assert all({sample["reward"] for sample in group["samples"]} == {0, 1} for group in groups)
    assert series(run.metrics, "train/filtered_reward") != series(run.metrics, "train/reward")


def test_dynamic_sampling_gives_up_when_no_rewards_differ(work):
    with pytest.raises(samestep.RunError, match="only 0 of 4 groups"):
        work.train(
            "grpo.use_dynamic_sampling=true", reward=lambda completions, **_: [1] * len(completions)
        )


def test_fault_reward_failures_are_counted_and_left_out(work):
    def score(completion_ids, **_):
        return [ids[0] % 10 or float("nan") for ids in completion_ids]

    run = work.train("env.python.max_unscored_fraction=0.9", reward=score)
    samples = samples_of(work)
    unscored = [sample for sample in samples if sample["token_ids"][0] % 10 == 0]
    assert sum(series(run.metrics, "train/unscored_samples")) == len(unscored) > 0
    assert all(sample["reward"] is None and sample["advantage"] == 0 for sample in unscored)
    assert sum(series(run.metrics, "train/num_valid_samples")) == len(samples) - len(unscored)


def test_fault_reward_a_high_failure_rate_stops_the_run_and_loses_no_step(work):
    def score(completions, output, **_):
        return [i / (int(output[0]) < 8) for i in range(len(completions))]

    with pytest.raises(
        samestep.RunError, match=r"4 of 16 samples went unscored.*ZeroDivisionError"
    ):
        work.train("data.shuffle=false", reward=score)
    assert work.saved_steps() == [2]


def test_the_math_environment_trains_on_gsm8k(work, request):
    data = request.config.rootpath.parent / "shared/data/gsm8k"
    if not data.is_dir():
        pytest.skip("../shared/data/gsm8k is absent")
    overrides = [
        f"policy.model_name={work.model}",
        f"data.train.data_path={data / 'train.jsonl'}",
        f"data.validation.data_path={data / 'test.jsonl'}",
        f"logger.log_dir={work.folder / 'logs'}",
        "checkpointing.enabled=false",
        "policy.generation.max_new_tokens=8",
        "grpo.max_num_steps=1",
        "grpo.max_val_samples=4",
    ]
    run = samestep.train(request.config.rootpath / "recipes/gsm8k.yaml", overrides)
    assert (
        series(run.metrics, "train/max_logprob_gap")
        == series(run.metrics, "train/unscored_samples")
        == [0]
    )
    assert all(group["answer"].replace(",", "").isdigit() for group in work.log("rollouts.jsonl"))


def test_fault_memory_logits_follow_the_chunk_size_and_results_do_not(
    new_workspace, launch, tmp_path
):
    vocab, positions = 60_000, 4 * 16 * 32
    model = write_model(tmp_path, vocab_size=vocab, hidden_size=16)
    shape = ["grpo.num_generations_per_prompt=16", "policy.generation.max_new_tokens=32"]
    rest = ["policy.generation.ignore_eos=true", "policy.sequence_packing.train_mb_tokens=4096"]
    reward = "env.python.reward=rewards.py:even_ids"
    rows = []
    for chunk in (64, positions):
        work = new_workspace(model)
        one_step = "grpo.max_num_steps=1", f"policy.logprob_chunk_size={chunk}"
        job = launch(command(work, *shape, *rest, reward, *one_step), work)
        assert job.wait() == 0 and job.said
        rows += work.log()
    small, whole = rows
    extra = whole["memory/peak_bytes"] - small["memory/peak_bytes"]
    assert 0.85 < extra / (4 * vocab * positions) < 1.15  # One FP32 copy, in backward too.
    assert small["train/loss"] == whole["train/loss"]
    assert small["train/grad_norm"] == pytest.approx(whole["train/grad_norm"], rel=1e-5)
    assert small["train/grad_norm"] > 0


def test_the_saved_recipe_repeats_the_run(work, monkeypatch):
    run = work.train("grpo.seed=7")
    first = work.state_bytes()
    shutil.rmtree(work.checkpoints)
    monkeypatch.chdir(work.folder)
    samestep.train(run.log_dir / "recipe.yaml")
    assert work.state_bytes() == first


def test_training_works_inside_inference_mode(work):
    with torch.inference_mode():
        assert min(series(work.train().metrics, "train/grad_norm")) > 0


@pytest.mark.parametrize("family", [family for family in FAMILIES if "moe" in family])
def test_experts_export_in_their_own_layout_and_a_frozen_router_stays(
    new_workspace, models, family
):
    run = new_workspace(models(family)).train(
        "policy.precision=float32", "policy.freeze_moe_router=true"
    )
    before, after = (
        load_file(f / "model.safetensors") for f in (models(family), run.checkpoint / "model")
    )
    assert {name: t.shape for name, t in after.items()} == {
        name: t.shape for name, t in before.items()
    }
    routers = {name for name in before if re.search(r"\.(gate|router)\.|layer_scalar", name)}
    assert {name for name in before if before[name].equal(after[name])} == routers != set()
    assert any(name.endswith("up_proj") for name in after) == family.endswith("stacked")
