"""A loss and an advantage in Python, against the built-in ones and against plain PyTorch."""

import pytest
import torch
from plain_grpo import Options
from test_gradients import EXACT, LINEAR_ADAM, NO_KL, STOP_EARLY, TWO_UPDATES, replay
from workspace import series

import samestep
from samestep import InputError, RunError

LOSSES = """
import os
import torch

def clipped(logprobs, old_logprobs, advantages, **_):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))

def whole(logprobs, old_logprobs, advantages, reference_logprobs, unfiltered_logprobs, entropy):
    d = reference_logprobs - unfiltered_logprobs
    kl = (unfiltered_logprobs - unfiltered_logprobs.detach()).exp() * (d.exp() - 1 - d)
    return clipped(logprobs, old_logprobs, advantages) + 0.3 * kl.clamp(-10, 10) - 0.5 * entropy

def gspo(logprobs, old_logprobs, advantages, sample_index):
    sums = torch.zeros(sample_index.max() + 1).index_add(0, sample_index, logprobs - old_logprobs)
    log_ratio = (sums / sample_index.bincount())[sample_index]
    return clipped(log_ratio, 0, advantages)

def corrected(logprobs, old_logprobs, advantages, sampler_logprobs):
    return (old_logprobs - sampler_logprobs).exp() * clipped(logprobs, old_logprobs, advantages)

def likelihood(logprobs):
    return -logprobs

def centred(rewards, **_):
    return rewards - rewards.mean()

def fails_on_a_rank(logprobs, old_logprobs, advantages, reference_logprobs):
    has_trained = not torch.equal(logprobs, reference_logprobs)
    if has_trained and os.environ["RANK"] == "3":
        raise KeyError("only here")
    return clipped(logprobs, old_logprobs, advantages)
"""
KL = "loss_fn.reference_policy_kl_penalty=0.3"
BONUS = "loss_fn.entropy_bonus=0.5"
FILTERED = ["policy.generation.temperature=0.8", "policy.generation.top_p=0.9"]
SMALL_BATCHES = "policy.sequence_packing.train_mb_tokens=64"


@pytest.fixture
def with_losses(new_workspace):
    def make(model=None):
        work = new_workspace(model)
        (work.folder / "losses.py").write_text(LOSSES)
        return work

    return make


def named(loss):
    return f"loss_fn.function=losses.py:{loss}"


def assert_same_gradients(ours, theirs):
    """Adam's first moment holds every update's gradient."""
    wanted = theirs.state("exp_avg")
    for name, moment in ours.state("exp_avg").items():
        assert (moment - wanted[name]).norm() <= 1e-4 * wanted[name].norm() + 1e-8, name
    for name in ("train/loss", "train/grad_norm", "train/kl_penalty", "train/global_valid_toks"):
        assert series(ours.log(), name) == pytest.approx(series(theirs.log(), name), 1e-4, 1e-6)
    assert min(series(theirs.log(), "train/grad_norm")) > 0


CASES = {
    "the engine adds its own terms": ("clipped", [KL, BONUS, *FILTERED], []),
    "the function takes them over": ("whole", [KL, BONUS, *FILTERED], []),
    "it gets a reference without a penalty": ("whole", [NO_KL], [KL, BONUS]),
    "per sample": (
        "gspo",
        ["loss_fn.token_level_loss=false"],
        ["loss_fn.sequence_level_importance_ratios=true"],
    ),
    "masked samples": (
        "clipped",
        ["grpo.overlong_filtering=true", "loss_fn.constant_length=8"],
        [],
    ),
    "no advantages": ("clipped", [NO_KL, "env.python.reward=rewards.py:first_is_low"], []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_built_in_loss_in_python_gives_its_gradients(with_losses, models, case):
    loss, shared, built_in = CASES[case]
    common = [*EXACT, STOP_EARLY, *TWO_UPDATES, SMALL_BATCHES, "grpo.max_num_steps=2", *shared]
    (ours := with_losses(models("qwen3"))).train(*common, named(loss))
    (theirs := with_losses(models("qwen3"))).train(*common, *built_in)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("loss", ["clipped", "corrected"])
def test_off_policy_samples_are_weighted_once(with_losses, loss):
    off_policy = ["policy.generation.quantisation.format=mxfp8", "grpo.max_num_steps=1", NO_KL]
    uncorrected = "loss_fn.use_importance_sampling_correction=false"
    ours, theirs, other = (
        with_losses().train(*off_policy, *more).metrics[0]["train/loss"]
        for more in ([named(loss)], [], [uncorrected])
    )
    assert abs(ours - theirs) < 1e-6 < abs(other - theirs) / 10


LAYOUTS = {
    "data": ("qwen3", []),
    "tensor and pipeline": ("qwen3", ["tensor_parallel_size=2", "pipeline_parallel_size=2"]),
    "context and shards": ("qwen3", ["context_parallel_size=2", "shard_weights=true"]),
    "experts": ("qwen3_moe", ["expert_parallel_size=2"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_ranks_with_the_loss_in_python_match_one_with_the_built_in(
    with_losses, models, pool, layout
):
    family, keys = LAYOUTS[layout]
    common = [*EXACT, STOP_EARLY, *TWO_UPDATES, SMALL_BATCHES, "grpo.max_num_steps=1", KL, BONUS]
    ours, theirs = with_losses(models(family)), with_losses(models(family))
    answers = pool.train(ours, 4, *common, named("whole"), *(f"policy.{key}" for key in keys))
    assert not isinstance(answers[0], str), answers
    theirs.train(*common)
    assert_same_gradients(ours, theirs)


SCRIPT = """
import json, sys, samestep

SCALE = 2

def doubled(logprobs, advantages, **_):
    return -SCALE * advantages * logprobs

overrides = {"cluster.gpus_per_node": 2, "loss_fn.reference_policy_kl_penalty": 0}
norms = []

def anneal(metrics):
    global SCALE
    norms.append(metrics["train/grad_norm"])
    SCALE = 2 if metrics["step"] < 2 else 1

try:
    samestep.train(sys.argv[1], overrides, loss=doubled, on_step=anneal)
except samestep.RunError as error:
    print(json.dumps([norms, str(error)]))
"""


def test_a_scripts_loss_reaches_the_ranks_that_it_starts_and_may_not_change(
    new_workspace, run_script
):
    plain = new_workspace().train(NO_KL, steps=1).metrics[0]["train/grad_norm"]
    (first, _), error = run_script(SCRIPT, (work := new_workspace()).recipe)
    assert first == pytest.approx(2 * plain, 1e-2)
    assert "on_step has changed a value that the loss reads" in error and work.saved_steps() == [2]


def test_samples_without_advantage_get_the_gradient_that_the_loss_gives_them(with_losses):
    common = *EXACT, NO_KL, "env.python.reward=rewards.py:first_is_low", "grpo.max_num_steps=1"
    (ours := with_losses()).train(*common, named("likelihood"))
    assert 0 in [s["advantage"] for g in ours.log("rollouts.jsonl") for s in g["samples"]]
    (theirs := with_losses()).train(
        *common,
        "loss_fn.disable_ppo_ratio=true",
        advantage=lambda rewards: torch.ones_like(rewards),
    )
    assert_same_gradients(ours, theirs)


def test_an_advantage_in_python_against_plain_pytorch(with_losses, models):
    overrides = [*TWO_UPDATES, "grpo.adv_estimator.function=losses.py:centred"]
    options = Options(updates=2, adamw=LINEAR_ADAM, centre_only=True)
    replay(with_losses(models("qwen3")), models("qwen3"), overrides, options, steps=2)


def test_an_advantage_sees_only_scored_samples_and_never_one_that_is_left_alone(work):
    def reward(completion_ids, output, **_):
        scored = 1 + int(output[0]) % 2 * 2
        return [float(i) if i < scored else None for i in range(len(completion_ids))]

    def standardised(rewards):
        return (rewards - rewards.mean()) / rewards.std()

    overrides = "env.python.max_unscored_fraction=1", "data.shuffle=false"
    work.train(*overrides, reward=reward, advantage=standardised, steps=1)
    found = [[s["advantage"] for s in group["samples"]] for group in work.log("rollouts.jsonl")]
    assert found == [[0, 0, 0, 0], [-1, 0, 1, 0]] * 2


@pytest.mark.parametrize(
    ("keyword", "function", "message"),
    [
        ("loss", lambda logprobs, **_: logprobs.mean(), r"returned the shape \[\], not a tensor"),
        ("loss", lambda logprobs, **_: None, "returned None"),
        ("loss", lambda logprobs, **_: logprobs.detach(), "does not depend on logprobs"),
        ("loss", lambda logprobs, **_: logprobs.log(), "not finite"),
        ("loss", lambda logprobs, **_: (0 * logprobs).sqrt(), "its gradient is not finite"),
        ("loss", lambda **_: 1 / 0, r"ZeroDivisionError.*test_custom_functions.py, line"),
        ("advantage", lambda rewards: rewards[1:], r"the shape \[3\].* each of 4 rewards"),
        ("advantage", lambda rewards: 0 * rewards / 0, r"returned \[nan, .*deviation of 0"),
    ],
)
def test_a_bad_answer_stops_the_run_before_any_update(work, keyword, function, message):
    with pytest.raises(RunError, match=f"The {keyword} lambda .*{message}"):
        work.train(**{keyword: function})
    assert work.log() == []


def test_a_function_that_cannot_be_called_is_refused(work):
    with pytest.raises(InputError, match=r"requires 'mask'.*sample_index"):
        work.train(loss=lambda logprobs, mask: logprobs)
    with pytest.raises(InputError, match="must take one argument"):
        work.train(advantage=lambda rewards, groups: rewards)
    with pytest.raises(InputError, match="loss= is GRPO's alone"):
        samestep.train(work.recipe, objective="sft", loss=lambda logprobs: logprobs)


def test_a_loss_that_fails_on_one_rank_of_a_pipeline_leaves_the_last_step_saved(with_losses, pool):
    work = with_losses()
    answers = pool.train(work, 4, named("fails_on_a_rank"), "policy.pipeline_parallel_size=2")
    assert all("On rank 3: The loss" in answer and "only here" in answer for answer in answers)
    assert work.saved_steps() == [1]


def test_an_edited_loss_is_refused_on_resume(with_losses):
    (work := with_losses()).train(named("clipped"), steps=1)
    (work.folder / "losses.py").write_text(LOSSES.replace("1.2", "1.3"))
    with pytest.raises(InputError, match=r"loss_fn.function \(losses.py\): has changed"):
        work.train(named("clipped"), steps=2)


def test_a_second_run_in_one_process_gets_the_edited_helper_of_its_loss(work):
    (work.folder / "scaled_loss.py").write_text(
        "from loss_scale import SCALE\n"
        "def loss(logprobs, advantages): return -SCALE * advantages * logprobs"
    )
    norms = []
    for scale in (1, 16):
        (work.folder / "loss_scale.py").write_text(f"SCALE = {scale}")
        run = work.train(NO_KL, loss="scaled_loss:loss", steps=1, fresh=True)
        norms.append(run.metrics[0]["train/grad_norm"])
    assert norms[1] == pytest.approx(16 * norms[0])


def test_a_loss_may_return_plain_zeros_where_no_sample_has_an_advantage(new_workspace):
    def lazy(logprobs, advantages):
        return -advantages * logprobs if advantages.any() else torch.zeros_like(advantages)

    common = *EXACT, NO_KL, "env.python.reward=rewards.py:first_is_low", "grpo.max_num_steps=1"
    (ours := new_workspace()).train(*common, loss=lazy)
    (theirs := new_workspace()).train(*common, "loss_fn.disable_ppo_ratio=true")
    assert_same_gradients(ours, theirs)
