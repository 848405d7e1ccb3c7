"""Whole steps against plain PyTorch. Adam's first moment shows the raw gradient, scale included."""

import functools
import math
import shutil

import plain_grpo
import pytest
import torch
from autocast import distance, gradient_of
from plain_grpo import Options
from plain_routers import RouterOptions
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, load_oracle
from workspace import series

from samestep._native import engine

EXACT = ["policy.precision=float32", "policy.max_grad_norm=null"]
# A large epsilon makes Adam linear in the gradient, so that rounding is not blown up into steps.
LINEAR_ADAM = {"lr": 0.3, "eps": 1.0}
# A seventh of the ids end a sample, so that lengths differ.
STOP_EARLY = f"policy.generation.stop_token_ids={list(range(0, 261, 7))}"
NO_KL = "loss_fn.reference_policy_kl_penalty=0"
TOLERANCES = {
    "train/loss": {"rel": 1e-3, "abs": 1e-5},
    "train/grad_norm": {"rel": 1e-3},
    "moe/load_balancing_loss": {"rel": 1e-5},
}


def as_parameters(work, stem):
    """Saved state under the oracle's own names and shapes, as transformers converts it."""
    folder = work.folder / stem
    folder.mkdir()
    shutil.copy(work.model / "config.json", folder)
    assert work.state(stem).keys() == load_file(work.model / "model.safetensors").keys()
    save_file(work.state(stem), folder / "model.safetensors")
    return load_oracle(folder).state_dict()


def replay(work, model, overrides, options, steps):
    run = work.train(*EXACT, STOP_EARLY, f"grpo.max_num_steps={steps}", *overrides)
    groups = work.log("rollouts.jsonl")
    by_step = [[group for group in groups if group["step"] == step + 1] for step in range(steps)]
    oracle, optimizer, history = plain_grpo.train(model, by_step, options)

    for ours, theirs in zip(run.metrics, history, strict=True):
        for name in {*theirs, *(name for name in ours if name.startswith("moe/"))}:
            assert ours[name] == pytest.approx(theirs[name], **TOLERANCES.get(name, {})), name
    assert series(run.metrics, "train/max_logprob_gap") == [0] * steps
    moments = as_parameters(work, "exp_avg")
    for name, parameter in oracle.named_parameters():
        wanted = optimizer.state[parameter]["exp_avg"]
        assert (moments[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-8, name
    return run, oracle


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_of_a_step(new_workspace, models, family):
    split = ["policy.sequence_packing.train_mb_tokens=64", "policy.logprob_chunk_size=5"]
    replay(new_workspace(models(family)), models(family), split, Options(), steps=1)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "nemotron_dense", "qwen3_5"])
def test_a_bf16_gradient_is_as_close_to_fp32s_as_autocasts(
    new_workspace, models, family, monkeypatch
):
    # With every expert chosen, rounding cannot send a token to another. The weights are BF16, as
    # published ones are: autocast would read FP32 embeddings and norms without rounding them.
    changes = {"num_experts_per_tok": 6} if "moe" in family else {}
    model = models(family, dtype=torch.bfloat16, **changes)
    overrides = "grpo.max_num_steps=1", "policy.max_grad_norm=null", NO_KL
    for kernels in set(engine.backend_names()) - {"plain", "portable"}:
        monkeypatch.setenv("SAMESTEP_KERNELS", kernels)
        work = new_workspace(model)
        work.train(*overrides)
        ours = {name: 10 * mean for name, mean in as_parameters(work, "exp_avg").items()}
        loss = functools.partial(plain_grpo.first_loss, groups=work.log("rollouts.jsonl"))
        rounded, exact = (gradient_of(model, loss, autocast) for autocast in (True, False))
        assert 0 < distance(ours, exact) <= distance(rounded, exact), kernels


VARIANTS = {
    "grpo": ([], {}),
    "dapo": (
        ["loss_fn.ratio_clip_max=0.28", "loss_fn.ratio_clip_c=1.3", "grpo.overlong_filtering=true"],
        {"clip": (0.2, 0.28), "dual_clip": 1.3, "drop_truncated": True},
    ),
    "gspo": (
        [
            "loss_fn.sequence_level_importance_ratios=true",
            "loss_fn.token_level_loss=false",
            "loss_fn.ratio_clip_min=0.1",
        ],
        {"variant": "gspo", "token_level": False, "clip": (0.1, 0.2)},
    ),
    "cispo": (["loss_fn.use_cispo=true"], {"variant": "cispo"}),
    "reinforce": (
        ["loss_fn.disable_ppo_ratio=true", "grpo.adv_estimator.name=reinforce_plus_plus"],
        {"variant": "reinforce", "estimator": "reinforce_plus_plus"},
    ),
    "k1": (
        ["loss_fn.reference_policy_kl_type=k1", "loss_fn.use_on_policy_kl_approximation=true"],
        {"kl_type": "k1", "on_policy_kl": True},
    ),
    "k2_clipped_norm": (
        ["loss_fn.reference_policy_kl_type=k2", "policy.max_grad_norm=0.9"],
        {"kl_type": "k2", "max_grad_norm": 0.9},
    ),
    "filtered": (
        [f"policy.generation.{key}" for key in ("temperature=0.8", "top_k=50", "top_p=0.9")],
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    ),
    "kl_in_reward": (
        ["loss_fn.use_kl_in_reward=true", "grpo.adv_estimator.name=reinforce_plus_plus"],
        {"kl_in_reward": True, "estimator": "reinforce_plus_plus"},
    ),
    "truncated_weights": (
        [
            "loss_fn.use_importance_sampling_correction=true",
            "loss_fn.truncated_importance_sampling_type=tis",
            "loss_fn.truncated_importance_sampling_ratio=0.8",
            "grpo.seq_logprob_error_threshold=1.5",
        ],
        {"max_weight": 0.8},
    ),
    "dr_grpo": (
        [
            "loss_fn.constant_length=8",
            "grpo.normalize_rewards=false",
            "grpo.use_leave_one_out_baseline=false",
            "policy.lr=2",
        ],
        {"constant_length": 8, "centre_only": True, "adamw": LINEAR_ADAM | {"lr": 2}},
    ),
    "entropy_bonus": (
        ["loss_fn.entropy_bonus=0.7", "policy.generation.temperature=0.8"],
        {"entropy_bonus": 0.7, "temperature": 0.8},
    ),
    "two_passes": (["grpo.passes_per_rollout=2"], {"passes": 2}),
    "checkpointed": (["policy.activation_checkpointing=true"], {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_rollouts_of_two_updates(new_workspace, models, variant):
    overrides, settings = VARIANTS[variant]
    common = [
        "policy.lr=0.3",
        "policy.adam_eps=1.0",
        "policy.train_global_batch_size=8",
        "loss_fn.reference_policy_kl_penalty=0.3",
    ]
    work = new_workspace(models("qwen3"))
    options = Options(beta=0.3, updates=2, **{"adamw": LINEAR_ADAM} | settings)
    run, oracle = replay(work, models("qwen3"), common + overrides, options, steps=2)

    for name, master in work.state().items():
        torch.testing.assert_close(master, oracle.get_parameter(name), rtol=0, atol=1e-5)
    last = run.metrics[-1]
    assert (last["train/kl_penalty"] == 0) == options.kl_in_reward
    assert last["train/probs_ratio_min"] < 1 - options.clip[0]  # So the clip took part.
    assert (last["train/tokens_outside_filter"] > 0) == (variant == "filtered")


def test_the_entropys_gradient_passes_through_capped_logits(new_workspace, models):
    model = models("gemma4")
    overrides = ["loss_fn.entropy_bonus=3", "policy.logprob_chunk_size=5"]
    run, _ = replay(new_workspace(model), model, overrides, Options(entropy_bonus=3), steps=1)
    assert 0 < run.metrics[0]["train/entropy"] < math.log(261)


def test_samples_without_advantage_still_count_in_the_denominator(work, models):
    overrides = [
        "env.python.reward=rewards.py:first_is_low",
        "loss_fn.reference_policy_kl_penalty=0",
    ]
    replay(work, models("llama"), overrides, Options(beta=0), steps=1)
    advantages = [s["advantage"] for g in work.log("rollouts.jsonl") for s in g["samples"]]
    assert 0 < advantages.count(0) < len(advantages)


TWO_UPDATES = ["policy.lr=0.3", "policy.adam_eps=1.0", "policy.train_global_batch_size=8"]


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_nano_moe"])
@pytest.mark.parametrize(
    ("balance", "token_level"),
    [("aux_loss", True), ("global_aux_loss", False), ("seq_aux_loss", True)],
)
def test_the_balance_loss_reaches_samples_without_advantage_too(
    new_workspace, models, family, balance, token_level
):
    overrides = [
        f"policy.moe_router_load_balancing_type={balance}",
        "policy.moe_aux_loss_coeff=0.7",
        f"loss_fn.token_level_loss={token_level}",
        "loss_fn.reference_policy_kl_penalty=0",
        "env.python.reward=rewards.py:first_is_low",
        "policy.sequence_packing.train_mb_tokens=40",
        f"policy.activation_checkpointing={not token_level}",
    ]
    work = new_workspace(models(family))
    options = Options(beta=0, token_level=token_level, routers=RouterOptions(balance, 0.7))
    replay(work, models(family), overrides, options, steps=1)
    assert 0 in [s["advantage"] for g in work.log("rollouts.jsonl") for s in g["samples"]]


def test_expert_biases_follow_the_load_of_each_update(new_workspace, models):
    model = models("nemotron_nano_moe")
    work = new_workspace(model)
    options = Options(updates=2, adamw=LINEAR_ADAM, routers=RouterOptions(bias_rate=0.01))
    overrides = [*TWO_UPDATES, "policy.moe_router_bias_update_rate=0.01"]
    _, oracle = replay(work, model, overrides, options, steps=2)
    name = "model.layers.1.mixer.gate.e_score_correction_bias"
    ours = as_parameters(work, "master")[name]
    torch.testing.assert_close(ours, oracle.state_dict()[name], rtol=0, atol=1e-6)
    assert (ours - load_oracle(model).state_dict()[name]).abs().max() > 0.035


# Over two steps, a change of one ulp in this Nemotron's weights moves the oracle's own gradient by
# more than the tolerance.
@pytest.mark.parametrize(("family", "steps"), [("qwen3_moe", 2), ("nemotron_nano_moe", 1)])
def test_router_replay_holds_the_samplers_experts_in_a_later_update(
    new_workspace, models, family, steps
):
    small_cache = ["policy.generation.cache_tokens=128", "policy.generation.max_batch_tokens=7"]
    loads = []
    for enabled in (True, False):
        overrides = [*TWO_UPDATES, *small_cache, f"policy.router_replay.enabled={enabled}"]
        options = Options(updates=2, adamw=LINEAR_ADAM, routers=RouterOptions(replay=enabled))
        run, _ = replay(new_workspace(models(family)), models(family), overrides, options, steps)
        loads.append({name: v for name, v in run.metrics[0].items() if name.startswith("moe/")})
    assert loads[0] != loads[1]
