"""Samplers on ranks of their own, on older weights, and on 8-bit ones."""

import copy
import functools
import shutil
import signal
import statistics
from unittest import mock

import pytest
import torch
from launches import ENDLESS, assert_ends
from rank_pool import with_logprobs
from safetensors.torch import load_file, save_file
from test_layouts import (
    COMMON,
    FP32,
    HYBRID,
    UNROUNDED,
    assert_close_state,
    assert_same_metrics,
    assert_same_rollouts,
    layout,
)
from test_quantised import CONFIGS, SIZES, quantise
from test_resume import wait_for_line
from tiny_models import edit_json, load_oracle
from workspace import series

import samestep
from samestep._run.reporter import Reporter

G = "policy.generation"
IN_FLIGHT = "grpo.async_grpo.in_flight_weight_updates=true"
EVERY_VERSION = "checkpointing.save_period=1", "checkpointing.keep_top_k=null"
IN_ORDER = "data.shuffle=false"


def apart(samplers):
    return f"{G}.colocated.enabled=false", f"{G}.colocated.resources.gpus_per_node={samplers}"


def lagging(lag):
    return (
        *("grpo.async_grpo.enabled=true", f"grpo.async_grpo.max_trajectory_age_steps={lag}"),
        "loss_fn.use_importance_sampling_correction=true",
    )


PLACEMENTS = {"one rank": (1, ()), "colocated": (2, ()), "apart": (2, apart(1))}


@pytest.fixture
def attempt(pool):
    """Gives a run's metrics, or its error as text."""

    def attempt(work, ranks, *overrides):
        if ranks > 1:
            return pool.train(work, ranks, *overrides)[0]
        describe = with_logprobs(Reporter._describe_sample)
        with mock.patch.object(Reporter, "_describe_sample", describe):
            try:
                return work.train(*overrides).metrics
            except samestep.RunError as error:
                return f"RunError: {error}"

    return attempt


@pytest.fixture
def train(attempt):
    def train(work, ranks, *overrides):
        metrics = attempt(work, ranks, *overrides)
        assert isinstance(metrics, list), metrics
        return metrics

    return train


def samples_of(work):
    """Each with its group's step and prompt, and its age when it was trained on."""
    return [
        sample
        | {"step": group["step"], "prompt_ids": group["prompt_ids"]}
        | {"age": group["step"] - 1 - sample["weight_version"]}
        for group in work.log("rollouts.jsonl")
        for sample in group["samples"]
    ]


def rows_of(work):
    return [(group["step"], group["row"]) for group in work.log("rollouts.jsonl")]


def folder_of(work, version):
    return work.checkpoints / f"step_{version}/model" if version else work.model


def versions_of(work):
    return functools.cache(lambda version: samestep.Model(folder_of(work, version)))


def rescore(model, sample):
    [logprobs] = model.logprobs([sample["prompt_ids"] + sample["token_ids"]])
    return logprobs[len(sample["prompt_ids"]) - 1 :]


# Family, trainers, samplers, their layouts, and whether the bits are those of one rank.
SPLITS = {
    "one and one": ("llama", 1, 1, (), True),
    "one and three": ("nemotron_nano_moe", 1, 3, layout(G, expert=3), True),
    "stages and experts": (
        *("qwen3_moe", 2, 2),
        (*layout(pipeline=2), *layout(G, expert=2), *HYBRID),
        True,
    ),
    "experts and replicas": (
        *("nemotron_nano_moe", 2, 2),
        (*layout(expert=2), *layout(G, expert=1), *HYBRID),
        True,
    ),
    "tensor ranks and one": ("qwen2", 2, 1, layout(tensor=2), False),
    "replicas and tensor ranks": ("qwen3", 2, 2, layout(G, tensor=2), False),
}


@pytest.mark.parametrize("name", SPLITS)
def test_ranks_of_their_own_give_one_ranks_samples_and_gradient(train, new_workspace, models, name):
    family, trainers, samplers, layouts, exact = SPLITS[name]
    work, expected = (new_workspace(models(family)) for _ in range(2))
    settings = (*COMMON, *(UNROUNDED if exact else [FP32]))
    train(expected, 1, *settings)
    metrics = train(work, trainers + samplers, *settings, *apart(samplers), *layouts)
    assert_same_rollouts(work, expected, exact)
    assert_same_metrics(metrics, expected.log())
    assert_close_state(work, expected, "exp_avg", 1e-5 if exact else 1e-4)
    assert metrics[0]["train/max_logprob_gap"] <= (0 if exact else 1e-4)


def test_a_run_moves_between_placements_and_keeps_its_bits(train, new_workspace):
    work, expected = new_workspace(), new_workspace()
    train(expected, 1, "grpo.max_num_steps=5")
    train(work, 1, "grpo.max_num_steps=1")
    train(work, 2, "grpo.max_num_steps=4", *apart(1))
    metrics = train(work, 1, "grpo.max_num_steps=5")
    assert work.state_bytes() == expected.state_bytes()
    assert series(metrics, "train/max_logprob_gap") == [0] * 5
    assert set(series(samples_of(work), "age")) == {0}


# Validation waits for the samplers, so that they get their whole lead however slow they are.
GREEDY_VALIDATION = (
    *("data.validation.data_path=rows.jsonl", "grpo.max_val_samples=4", "grpo.val_period=1"),
    *(f"{G}.val_temperature=0", "env.python.reward=rewards.py:id_sum"),
)


@pytest.mark.parametrize("lag", [1, 2])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_async_samples_come_from_their_own_version_within_the_lag(train, work, placement, lag):
    ranks, where = PLACEMENTS[placement]
    settings = *EVERY_VERSION, *GREEDY_VALIDATION, IN_ORDER, "grpo.max_num_steps=6"
    metrics = train(work, ranks, *where, *lagging(lag), *settings)
    samples, model = samples_of(work), versions_of(work)
    assert (min(series(samples, "age")), max(series(samples, "age"))) == (0, lag)
    for sample in samples:
        assert rescore(model(sample["weight_version"]), sample) == sample["logprobs"]

    first_prompts = [group["prompt_ids"] for group in work.log("rollouts.jsonl")[:4]]
    assert series(metrics, "step") == [1, 2, 3, 4, 5, 6]
    for row in metrics:
        ages = [sample["age"] for sample in samples if sample["step"] == row["step"]]
        assert row["train/avg_trajectory_age"] == pytest.approx(statistics.mean(ages))
        assert row["train/max_trajectory_age"] == max(ages)
        assert (row["train/max_logprob_gap"] > 0) == (max(ages) > 0)
        assert row["timing/train/exposed_generation"] >= 0 < row["timing/train/weight_sync"]
        greedy = model(row["step"]).generate(first_prompts, max_new_tokens=8, temperature=0)
        scores = [sum(sample.token_ids) / 1000 for [sample] in greedy]
        assert row["validation/accuracy"] == pytest.approx(statistics.mean(scores))


def plain_logprobs(model, sample):
    ids = torch.tensor(sample["prompt_ids"] + sample["token_ids"])
    logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[len(sample["prompt_ids"]) - 1 :, 0]


def plain_off_policy_steps(work, steps):
    """Each token's policy gradient, weighted by its probability now over that when sampled."""
    model = load_oracle(work.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3, eps=1.0)
    versions = []
    for step in range(1, steps + 1):
        versions.append(copy.deepcopy(model).requires_grad_(False))
        weights, terms = [], []
        for sample in (sample for sample in samples_of(work) if sample["step"] == step):
            now = plain_logprobs(model, sample)
            then = plain_logprobs(versions[sample["weight_version"]], sample)
            weights.append((now.detach() - then).exp())
            terms.append(-weights[-1] * sample["advantage"] * now)
        optimizer.zero_grad()
        torch.cat(terms).mean().backward()
        optimizer.step()
    moments = {name: optimizer.state[x]["exp_avg"] for name, x in model.named_parameters()}
    return moments, torch.cat(weights)


def test_an_off_policy_step_has_the_corrected_gradient(train, new_workspace, models):
    work = new_workspace(models("qwen3"))
    settings = (
        *(FP32, "policy.max_grad_norm=null", "loss_fn.reference_policy_kl_penalty=0"),
        *("policy.lr=0.3", "policy.adam_eps=1.0"),  # Adam is then linear in the gradient.
    )
    metrics = train(work, 1, *lagging(1), *settings, "grpo.max_num_steps=3")
    moments, weights = plain_off_policy_steps(work, steps=3)
    assert weights.std() > 0.1  # So a missing correction would show.
    mean_weight = metrics[-1]["train/sampling_importance_ratio"]
    assert mean_weight == pytest.approx(weights.mean().item(), rel=1e-4)
    for name, ours in work.state("exp_avg").items():
        assert (ours - moments[name]).norm() <= 1e-4 * moments[name].norm(), name


def versions_by_token(model, sample):
    """The version whose bits each logprob has, or None."""
    candidates = range(sample["weight_version"], sample["step"])
    scores = {version: rescore(model(version), sample) for version in candidates}
    return [
        next((version for version in candidates if scores[version][index] == logprob), None)
        for index, logprob in enumerate(sample["logprobs"])
    ]


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("family", ["llama", "nemotron_dense"])
def test_weights_change_in_flight(train, new_workspace, models, family, recompute):
    work = new_workspace(models(family))
    settings = (
        *(IN_FLIGHT, f"grpo.async_grpo.recompute_kv_cache_after_weight_updates={recompute}"),
        # Sampling takes hundreds of forward passes and training a few, so refits interrupt it.
        *(f"{G}.max_batch_sequences=2", f"{G}.max_new_tokens=100", f"{G}.ignore_eos=true"),
        *("policy.max_total_sequence_length=160", "grpo.num_generations_per_prompt=2"),
    )
    train(work, 2, *apart(1), *lagging(1), *settings, *EVERY_VERSION, "grpo.max_num_steps=6")
    samples, model = samples_of(work), versions_of(work)
    assert set(series(samples, "age")) == {0, 1}
    histories = [versions_by_token(model, sample) for sample in samples]
    assert [history[0] for history in histories] == series(samples, "weight_version")
    mixed = [history for history in histories if len(set(history)) > 1]
    assert mixed
    for history in mixed:
        old = history[0]
        after = history[history.count(old) :]
        assert old not in after
        if recompute:
            assert set(after) == {old + 1}
        else:  # New weights on an old cache are neither version, until its effect has faded.
            assert after[0] is None


@pytest.mark.parametrize("placement", ["one rank", "apart"])
def test_fault_resume_an_async_run_trains_each_prompt_once(train, work, placement):
    """Stops early, with rollouts ordered ahead, and ends when the data runs out."""
    ranks, where = PLACEMENTS[placement]
    settings = *where, *lagging(2), "grpo.max_num_epochs=1", "grpo.max_num_steps=1000"
    stop = *GREEDY_VALIDATION, "grpo.stop_at_validation_metric=accuracy"
    train(work, ranks, *settings, *stop, "grpo.stop_at_validation_threshold=0", "grpo.val_period=5")
    assert work.saved_steps() == [5]
    metrics = train(work, ranks, *settings, *GREEDY_VALIDATION, "grpo.val_period=0")
    assert series(metrics, "step") == list(range(1, 17))
    assert sorted(row for _, row in rows_of(work)) == list(range(64))
    assert max(series(samples_of(work), "age")) <= 2


def test_fault_resume_a_signal_drops_no_prompt_that_was_in_flight(train, work, local):
    settings = *apart(1), *lagging(2), IN_FLIGHT, IN_ORDER, "checkpointing.save_period=100000"
    job = local(2, *settings, ENDLESS)
    wait_for_line(job, "step 2/")
    job.process.terminate()
    assert_ends(job, 128 + signal.SIGTERM)
    [step] = work.saved_steps()
    train(work, 2, *settings, f"grpo.max_num_steps={step + 3}")
    assert rows_of(work) == [(1 + index // 4, index % 64) for index in range(4 * (step + 3))]


@pytest.mark.parametrize("placement", ["one rank", "apart"])
def test_async_dynamic_sampling_fills_each_step_until_the_data_runs_out(train, work, placement):
    ranks, where = PLACEMENTS[placement]
    settings = (
        *("grpo.use_dynamic_sampling=true", "env.python.reward=rewards.py:first_is_low"),
        *(IN_ORDER, "grpo.max_num_epochs=1", "grpo.max_num_steps=1000"),
    )
    steps = len(train(work, ranks, *where, *lagging(2), *settings))
    assert 3 < steps < 16 and work.saved_steps()[-1] == steps
    trained_at, rows = zip(*rows_of(work), strict=True)
    assert list(trained_at) == sorted(4 * list(range(1, steps + 1)))
    assert list(rows) == sorted(set(rows))
    for group in work.log("rollouts.jsonl"):
        assert set(series(group["samples"], "reward")) == {0, 1}
    assert 0 < max(series(samples_of(work), "age")) <= 2


FRAGILE = """
def score(completions, output, **_):
    return [i / (int(output[0]) < {rows}) for i in range(len(completions))]
"""


@pytest.mark.parametrize("placement", ["one rank", "apart"])
def test_fault_reward_failing_ahead_of_the_trainer_loses_no_step(attempt, train, work, placement):
    ranks, where = PLACEMENTS[placement]
    settings = *where, *lagging(2), IN_ORDER, "grpo.max_num_steps=6"
    reward = "env.python.reward=fragile.py:score"
    (work.folder / "fragile.py").write_text(FRAGILE.format(rows=12))
    error = attempt(work, ranks, *settings, reward)
    assert error.startswith("RunError") and "ZeroDivisionError" in error
    # The fourth rollout fails. A colocated run makes it before it trains step 2.
    assert work.saved_steps() == series(work.log(), "step")[-1:] == [3 if where else 1]
    (work.folder / "fragile.py").write_text(FRAGILE.format(rows=1000))
    train(work, ranks, *settings, reward, "checkpointing.allow_changes=true")
    assert rows_of(work) == [(1 + row // 4, row) for row in range(24)]


def quantised(kind, **details):
    values = {"format": kind} | details
    return tuple(f"{G}.quantisation.{name}={value}" for name, value in values.items())


def as_8_bit(work, version, kind, chosen):
    """A version of the weights as a published checkpoint, quantised in plain PyTorch."""
    folder = shutil.copytree(folder_of(work, version), work.folder / f"{kind}_{version}")
    tensors = {}
    for path in list(folder.glob("model*.safetensors*")):  # Several ranks write an index too.
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    for name, tensor in tensors.copy().items():
        if "_proj" in name and tensor.dim() > 1 and chosen(name):
            tensors[name], tensors[f"{name}_scale_inv"], _ = quantise(
                tensor.bfloat16().float(), kind
            )
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=CONFIGS[kind])
    return samestep.Model(folder)


def assert_sampled_in_8_bits(work, kind, chosen=lambda name: True):
    model = functools.cache(lambda version: as_8_bit(work, version, kind, chosen))
    for sample in samples_of(work):
        assert rescore(model(sample["weight_version"]), sample) == sample["logprobs"]


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(
    ("family", "sizes", "ranks", "placement"),
    [
        ("nemotron_super_moe_stacked", {}, 1, ()),
        ("nemotron_nano_moe", {}, 2, (*layout(expert=2), *HYBRID)),
        ("qwen3_moe", SIZES, 4, (*apart(2), *layout(G, expert=2))),
    ],
    ids=["one rank", "colocated", "apart"],
)
def test_quantised_rollouts_are_those_of_an_8_bit_checkpoint(
    train, new_workspace, models, kind, family, sizes, ranks, placement
):
    work = new_workspace(models(family, **sizes))
    metrics = train(work, ranks, *placement, *quantised(kind), *EVERY_VERSION)
    assert_sampled_in_8_bits(work, kind)
    assert min(series(metrics, "train/max_logprob_gap")) > 0
    assert min(series(metrics, "timing/train/prepare_for_generation/total")) > 0
    assert max(series(metrics, "train/gen_kl_error")) < 0.15
    errors = series(metrics, "train/token_mult_prob_error")
    assert statistics.median(errors) < 1.5 and errors[-1] < 2


KEPT = {
    "by name": (
        {"keep_bf16": "[o_proj,layers.1.mlp]"},
        lambda name: "o_proj" not in name and "layers.1.mlp" not in name,
    ),
    "a fused matrix whole": (
        {"keep_bf16": "[k_proj,up_proj]"},
        lambda name: "o_proj" in name or "down_proj" in name,
    ),
    "both ends": (
        {"first_layers_in_bf16": 1, "last_layers_in_bf16": 2},
        lambda name: "layers.1." in name,
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_the_chosen_matrices_stay_in_bf16(train, new_workspace, models, name):
    details, is_quantised = KEPT[name]
    work = new_workspace(models("llama", num_hidden_layers=4))
    train(work, 1, *quantised("mxfp8", **details), "grpo.max_num_steps=1")
    assert_sampled_in_8_bits(work, "mxfp8", is_quantised)


@pytest.mark.parametrize("details", [{"keep_bf16": "[_proj]"}, {"first_layers_in_bf16": 2}])
def test_with_every_matrix_kept_there_is_no_gap(train, work, details):
    metrics = train(work, 1, *quantised("fp8", **details))
    assert series(metrics, "train/max_logprob_gap") == [0] * 3


def test_a_quantised_sampler_holds_half_the_bytes(train, new_workspace, models):
    model = models("llama", hidden_size=256, intermediate_size=1024)
    settings = *apart(1), "grpo.max_num_steps=1", "checkpointing.enabled=false"
    wide, *narrow = (
        train(new_workspace(model), 2, *settings, *how)[0]["memory/sampler_weight_bytes"]
        for how in ((), *map(quantised, CONFIGS))
    )
    assert wide == pytest.approx(2 * load_oracle(model).num_parameters(), rel=0.05)
    assert all(0.5 < size / wide < 0.56 for size in narrow), (wide, narrow)
