"""Whole steps against plain PyTorch. Adam's first moment shows the raw gradient, scale included."""

import shutil

import plain_grpo
import pytest
import torch
from plain_grpo import Options
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, load_oracle
from workspace import series

EXACT = ["policy.precision=float32", "policy.max_grad_norm=null"]
# A large epsilon makes Adam linear in the gradient, so that rounding is not blown up into steps.
LINEAR_ADAM = {"lr": 0.3, "eps": 1.0}
# A seventh of the ids end a sample, so that lengths differ.
STOP_EARLY = f"policy.generation.stop_token_ids={list(range(0, 261, 7))}"


def as_parameters(work, stem):
    """Saved state under the oracle's own names and shapes, as transformers converts it."""
    folder = work.folder / stem
    folder.mkdir()
    shutil.copy(work.model / "config.json", folder)
    assert work.state(stem).keys() == load_file(work.model / "model.safetensors").keys()
    save_file(work.state(stem), folder / "model.safetensors")
    return dict(load_oracle(folder).named_parameters())


def replay(work, model, overrides, options, steps):
    run = work.train(*EXACT, STOP_EARLY, f"grpo.max_num_steps={steps}", *overrides)
    groups = work.log("rollouts.jsonl")
    by_step = [[group for group in groups if group["step"] == step + 1] for step in range(steps)]
    oracle, optimizer, history = plain_grpo.train(model, by_step, options)

    losses, norms = zip(*history, strict=True)
    assert series(run.metrics, "train/loss") == pytest.approx(losses, rel=1e-3, abs=1e-5)
    assert series(run.metrics, "train/grad_norm") == pytest.approx(norms, rel=1e-3)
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


VARIANTS = {
    "grpo": ([], {}),
    "dapo": (
        ["loss_fn.ratio_clip_max=0.28", "loss_fn.ratio_clip_c=1.3", "grpo.overlong_filtering=true"],
        {"clip": (0.2, 0.28), "dual_clip": 1.3, "drop_truncated": True},
    ),
    "gspo": (
        ["loss_fn.sequence_level_importance_ratios=true", "loss_fn.token_level_loss=false"],
        {"variant": "gspo", "token_level": False},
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
    options = Options(beta=0.3, updates=2, adamw=LINEAR_ADAM, **settings)
    run, oracle = replay(work, models("qwen3"), common + overrides, options, steps=2)

    for name, master in work.state().items():
        torch.testing.assert_close(master, oracle.get_parameter(name), rtol=0, atol=1e-5)
    last = run.metrics[-1]
    assert (last["train/kl_penalty"] == 0) == options.kl_in_reward
    assert last["train/probs_ratio_min"] < 0.8  # So the clip took part.
    assert (last["train/tokens_outside_filter"] > 0) == (variant == "filtered")


def test_samples_without_advantage_still_count_in_the_denominator(work, models):
    overrides = [
        "env.python.reward=rewards.py:first_is_low",
        "loss_fn.reference_policy_kl_penalty=0",
    ]
    replay(work, models("llama"), overrides, Options(beta=0), steps=1)
    advantages = [s["advantage"] for g in work.log("rollouts.jsonl") for s in g["samples"]]
    assert 0 < advantages.count(0) < len(advantages)
