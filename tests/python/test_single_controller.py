"""NeMo RL's single-controller recipes. tests/cpp/group_buffer_test.cpp has the samplers' rules."""

import json
import threading
from collections import Counter
from unittest import mock

import pytest
from processes import PATIENCE_S
from test_agents_training import agent  # noqa: F401
from test_deployments import (  # noqa: F401
    EVERY_VERSION,
    IN_ORDER,
    PLACEMENTS,
    G,
    apart,
    attempt,
    rows_of,
    samples_of,
    train,
    versions_by_token,
    versions_of,
)
from test_layouts import (
    COMMON,
    UNROUNDED,
    assert_close_state,
    assert_same_metrics,
    assert_same_rollouts,
)
from workspace import series

from samestep._run.reporter import Reporter
from samestep._run.task import Task

# ruff: noqa: F811

DYNAMIC = (
    *("grpo.use_dynamic_sampling=true", "env.python.reward=rewards.py:first_is_low"),
    *(IN_ORDER, "grpo.max_num_epochs=1"),
)


def controlled(sampler="in_order", lag=0, **limits):
    window = "max_lookahead_versions" if sampler == "in_order" else "max_staleness_versions"
    keys = {"sampler.name": sampler, f"sampler.{window}": lag} | limits
    return "data_plane.enabled=true", *(f"async_rl.{key}={value}" for key, value in keys.items())


def dropped_of(work):
    path = max((work.folder / "logs").glob("exp_*")) / "dropped.jsonl"
    return work.log(path.name) if path.exists() else []


def assert_every_prompt_is_accounted_for(work):
    """In one epoch of rows that come in order."""
    newest = work.checkpoints / f"step_{work.saved_steps()[-1]}"
    info = json.loads((newest / "training_info.json").read_text())
    rows = [row for _, row in rows_of(work)] + series(dropped_of(work), "row") + info["backlog"]
    assert sorted(rows) == list(range(info["epoch_offset"]))
    counts = Counter(series(dropped_of(work), "step"))
    assert all(row["train/dropped_prompts"] == counts[row["step"]] for row in work.log())


@pytest.mark.parametrize("sampler", ["in_order", "weight_fifo", "ready_first"])
def test_without_lag_it_is_the_synchronous_run_to_the_bit(train, new_workspace, sampler):
    work, expected = new_workspace(), new_workspace()
    train(expected, 1)
    metrics = train(work, 2, *apart(1), *controlled(sampler, max_inflight_prompts=3))
    assert work.state_bytes() == expected.state_bytes()
    assert series(metrics, "train/max_logprob_gap") == [0] * 3
    assert min(series(metrics, "data_plane/stored_bytes")) > 0


STREAMED = {
    "dense": ("llama", ()),
    "masks and sequence means": (
        "qwen3",
        (
            "grpo.seq_logprob_error_threshold=2",
            "grpo.overlong_filtering=true",
            "loss_fn.token_level_loss=false",
        ),
    ),
    "expert biases": (
        "nemotron_nano_moe",
        ("policy.moe_router_bias_update_rate=0.01", "policy.router_replay.enabled=true"),
    ),
}


@pytest.mark.parametrize("name", STREAMED)
def test_streaming_gives_the_whole_steps_gradient_repeatably(train, new_workspace, models, name):
    family, settings = STREAMED[name]
    settings = *settings, *UNROUNDED
    work, again, expected = (new_workspace(models(family)) for _ in range(3))
    streaming = *COMMON, *settings, *controlled(min_groups_for_streaming_train=2)
    train(expected, 1, *COMMON, *settings)
    metrics = train(work, 2, *apart(1), *streaming)
    assert metrics[0]["train/grad_norm"] > 0
    assert_same_rollouts(work, expected, exact=True)
    assert_same_metrics(metrics, expected.log())
    assert_close_state(work, expected, "exp_avg", 1e-5)
    assert_close_state(work, expected, "master", 1e-5)
    train(again, 1, *streaming, "async_rl.max_inflight_prompts=1")
    assert work.state_bytes() == again.state_bytes()


@pytest.mark.parametrize(
    "needs_all",
    [
        ("grpo.adv_estimator.name=reinforce_plus_plus",),
        ("policy.moe_router_load_balancing_type=seq_aux_loss", "policy.moe_aux_loss_coeff=0.1"),
    ],
    ids=["whitening", "balance loss"],
)
def test_what_needs_the_whole_step_waits_for_it(train, new_workspace, models, needs_all, capfd):
    work, expected = (new_workspace(models("qwen3_moe")) for _ in range(2))
    train(expected, 1, *needs_all)
    train(work, 1, *needs_all, *controlled(min_groups_for_streaming_train=1))
    assert work.state_bytes() == expected.state_bytes()
    assert "async_rl.min_groups_for_streaming_train" in capfd.readouterr().err  # It has no effect.


# The reward of one row is held up until a file appears.
HELD = """
import pathlib, time

def score(completion_ids, output, **_):
    while output[0] == "{row}" and not pathlib.Path({signal!r}).exists():
        time.sleep(0.01)
    return [100 * (output[0] == "{row}") + sum(ids) / 1000 for ids in completion_ids]
"""


def hold_up(work, row):
    signal = work.folder / "go_on"
    (work.folder / "held.py").write_text(HELD.format(row=row, signal=str(signal)))
    return signal, (
        "env.python.reward=held.py:score",
        "env.python.num_workers=2",
        "env.python.timeout_s=600",
        IN_ORDER,
    )


def test_training_begins_before_the_last_group_has_its_reward(work):
    signal, held = hold_up(work, row=3)
    on_progress = Reporter.on_progress

    def release_when_training(self, phase, done, total):
        if phase == "training":
            signal.touch()
        on_progress(self, phase, done, total)

    settings = *apart(1), *controlled(min_groups_for_streaming_train=1), "grpo.max_num_steps=1"
    with mock.patch.object(Reporter, "on_progress", release_when_training):
        [row] = work.train("cluster.gpus_per_node=2", *settings, *held).metrics
    assert (row["train/unscored_samples"], row["train/num_valid_samples"]) == (0, 16)


@pytest.mark.parametrize("sampler", ["windowed", "ready_first"])
def test_fault_resume_a_straggler_holds_nothing_up_and_is_not_lost(train, work, sampler):
    """Row 0 is still without its reward when the first run stops."""
    signal, held = hold_up(work, row=0)
    settings = *apart(1), *held, "grpo.max_num_epochs=1"
    settings += controlled(sampler, 1, max_buffered_rollouts=8, min_groups_for_streaming_train=2)
    on_step = Reporter.on_step

    def interrupt_after_step_3(self, step, metrics):
        on_step(self, step, metrics)
        if step == 3:
            raise OSError("the log's disk is full")

    with mock.patch.object(Reporter, "on_step", interrupt_after_step_3), pytest.raises(OSError):
        work.train("cluster.gpus_per_node=2", *settings, "grpo.max_num_steps=100")
    assert work.saved_steps() == [3] and 0 not in [row for _, row in rows_of(work)]
    assert_every_prompt_is_accounted_for(work)

    signal.touch()
    train(work, 2, *settings, "grpo.max_num_steps=100")
    assert_every_prompt_is_accounted_for(work)
    assert 0 in [row for _, row in rows_of(work)] + series(dropped_of(work), "row")


def test_a_window_drops_and_records_what_has_grown_too_old(work):
    """Row 0 gets its reward only after step 3."""
    signal, held = hold_up(work, row=0)
    on_step, collect, arrived = Reporter.on_step, Task.collect, threading.Event()

    def watch_for_row_0(self, wait_s):
        verdicts = collect(self, wait_s)
        if any(scores[0] >= 100 for _, scores, *_ in verdicts):
            arrived.set()
        return verdicts

    def release_after_step_3(self, step, metrics):
        on_step(self, step, metrics)
        if step == 3:
            signal.touch()
            assert arrived.wait(PATIENCE_S)

    settings = *apart(1), *held, *controlled("windowed", 1, max_buffered_rollouts=8)
    with (
        mock.patch.object(Reporter, "on_step", release_after_step_3),
        mock.patch.object(Task, "collect", watch_for_row_0),
    ):
        work.train("cluster.gpus_per_node=2", *settings, "grpo.max_num_steps=5")
    assert (0, "too_old") in [(row["row"], row["reason"]) for row in dropped_of(work)]
    assert max(series(samples_of(work), "age")) <= 1
    assert_every_prompt_is_accounted_for(work)


def test_a_colocated_window_wastes_no_prompt(train, work):
    train(work, 1, *controlled("windowed", 1), "grpo.max_num_epochs=1", "grpo.max_num_steps=100")
    assert sorted(row for _, row in rows_of(work)) == list(range(64))


def test_fault_resume_without_lag_a_pool_keeps_its_bits_and_uses_all_its_prompts(
    train, new_workspace
):
    """Its steps end in the middle of a batch."""
    work, expected = new_workspace(), new_workspace()
    settings = *DYNAMIC, *controlled("ready_first"), "grpo.batch_multiplier=4"
    train(expected, 1, *settings, "grpo.max_num_steps=100")
    for steps in (1, 2, 100):
        train(work, 1, *settings, f"grpo.max_num_steps={steps}")
    assert work.state_bytes() == expected.state_bytes()
    assert len(rows_of(work)) + len(dropped_of(work)) > 48  # It got into the last batch.


@pytest.mark.parametrize("sampler", ["in_order", "weight_fifo", "windowed", "ready_first"])
def test_every_token_is_its_own_versions_and_within_the_lag(train, work, sampler):
    settings = controlled(sampler, 2, min_groups_for_streaming_train=1, max_inflight_prompts=6)
    settings += ("async_rl.recompute_kv_cache_after_weight_updates=true", IN_ORDER)
    train(work, 2, *apart(1), *settings, *EVERY_VERSION, "grpo.max_num_steps=5")
    samples, model = samples_of(work), versions_of(work)
    for sample in samples:
        history = versions_by_token(model, sample)
        assert history[0] == sample["weight_version"] and None not in history
    assert max(series(samples, "age")) > 0
    assert max(series(samples, "age")) <= 2 or sampler == "ready_first"
    assert_every_prompt_is_accounted_for(work)


@pytest.mark.parametrize("sampler", [None, "in_order", "ready_first"])
def test_dynamic_sampling_records_the_prompts_that_it_passes_over(train, work, sampler):
    settings = *DYNAMIC, "grpo.batch_multiplier=2", *(controlled(sampler, 1) if sampler else ())
    for steps in (2, 100):
        train(work, 1, *settings, f"grpo.max_num_steps={steps}")
        assert_every_prompt_is_accounted_for(work)
    reasons = {"equal_rewards"} | (set() if sampler == "ready_first" else {"surplus"})
    assert set(series(dropped_of(work), "reason")) == reasons
    for group in work.log("rollouts.jsonl"):
        assert set(series(group["samples"], "reward")) == {0, 1}


def test_episodes_of_several_turns_stream_too(train, agent):
    work, expected = agent(), agent()
    train(expected, 1, "grpo.max_num_steps=1", *UNROUNDED)
    streaming = controlled(min_groups_for_streaming_train=1, max_inflight_prompts=2)
    metrics = train(work, 2, *apart(1), *streaming, "grpo.max_num_steps=1", *UNROUNDED)
    assert_same_rollouts(work, expected, exact=True)
    assert_close_state(work, expected, "exp_avg", 1e-5)
    assert metrics[0]["train/avg_turns_per_sample"] == 5


def test_fault_reward_groups_of_a_failed_batch_fill_no_step(attempt, work):
    (work.folder / "broken.py").write_text(
        "def score(completions, **_):\n    raise OSError('down')"
    )
    settings = controlled("ready_first", 3, max_inflight_prompts=16)
    error = attempt(work, 2, *apart(1), *settings, "env.python.reward=broken.py:score")
    assert "max_unscored_fraction" in error and "down" in error
    assert work.log() == []
