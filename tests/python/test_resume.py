"""Checkpoints, resuming and signals."""

import json
import random
import shutil
import signal
import time

import pytest
from launches import assert_ends, command
from workspace import series

import samestep

# A schedule, a reference model and a short epoch, so that each must be restored.
VARIED = ["policy.lr_schedule=cosine", "policy.decay_steps=50", "grpo.num_prompts_per_step=12"]


def wait_for_line(job, start):
    job.until(lambda: f"\n{start}" in f"\n{job.said}")


def learning_curve(work):
    return [(row["step"], row["train/reward"], row["train/grad_norm"]) for row in work.log()]


def test_fault_resume_n_steps_and_m_more_equal_n_plus_m(new_workspace):
    whole, parts = new_workspace(), new_workspace()
    whole.train(*VARIED, "grpo.max_num_steps=8")
    parts.train(*VARIED, "grpo.max_num_steps=3")
    parts.train(*VARIED, "grpo.max_num_steps=5")
    run = parts.train(*VARIED, "grpo.max_num_steps=8", "policy.generation.max_batch_tokens=9")
    assert parts.state_bytes() == whole.state_bytes()
    assert learning_curve(parts) == learning_curve(whole)
    assert run.log_dir.name == "exp_001"


def test_sigkill_at_any_moment_changes_no_bit(new_workspace, launch):
    overrides = [*VARIED, "grpo.max_num_steps=60", "checkpointing.save_period=1"]
    calm, stormy = new_workspace(), new_workspace()
    calm.train(*overrides)
    dice = random.Random(0)
    for attempt in range(6):
        job = launch(command(stormy, *overrides), stormy)
        wait_for_line(job, "step " if attempt else "Training")
        if attempt % 2:  # Aim at the middle of a save, or of pruning.
            while job.process.poll() is None and not any(stormy.checkpoints.glob("tmp_*")):
                pass
            time.sleep(dice.uniform(0, 0.01))
        else:
            time.sleep(dice.uniform(0, 0.1))
        job.process.kill()
        assert job.wait() == -signal.SIGKILL
    stormy.train(*overrides)
    assert stormy.state_bytes() == calm.state_bytes()
    assert learning_curve(stormy) == learning_curve(calm)
    assert stormy.log("rollouts.jsonl") == calm.log("rollouts.jsonl")
    assert sorted(p.name for p in stormy.checkpoints.glob("*step*")) == [
        "step_58",
        "step_59",
        "step_60",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_last_whole_step(new_workspace, launch, number):
    overrides = ["checkpointing.save_period=100000", "policy.train_global_batch_size=4"]
    calm, stopped = new_workspace(), new_workspace()
    job = launch(command(stopped, *overrides, "grpo.max_num_steps=10000"), stopped)
    wait_for_line(job, "step 2/")
    job.process.send_signal(number)
    assert_ends(job, 128 + number)
    [step] = stopped.saved_steps()
    assert step == stopped.log()[-1]["step"]
    for work in (calm, stopped):
        work.train(*overrides, f"grpo.max_num_steps={step + 2}")
    assert stopped.state_bytes() == calm.state_bytes()


def test_a_signal_abandons_a_rollout_that_waits_for_its_reward(work, launch):
    (work.folder / "slow.py").write_text(
        "import pathlib, time\n"
        "def score(completions, output, **_):\n"
        "    if int(output[0]) >= 4:\n"
        "        pathlib.Path('waiting').touch()\n"
        "        time.sleep(1000)\n"
        "    return list(range(len(completions)))\n"
    )
    job = launch(command(work, "data.shuffle=false", "env.python.reward=slow.py:score"), work)
    job.until((work.folder / "waiting").exists)
    job.process.terminate()
    job.process.wait(timeout=30)
    assert job.process.returncode == 128 + signal.SIGTERM
    assert work.saved_steps() == [1]


def test_the_deadline_saves_and_asks_to_be_run_again(work, launch):
    job = launch(command(work, "checkpointing.checkpoint_must_save_by=00:00:00:01"), work)
    assert (job.wait(), work.saved_steps()) == (75, [1])
    assert series(work.train().metrics, "step") == [1, 2, 3]


def test_a_finished_run_does_nothing_more(work):
    first = work.train()
    saved = work.checkpoint_bytes()
    assert work.train() == first
    assert work.checkpoint_bytes() == saved


def test_pruning_keeps_the_best_and_the_latest(work):
    ranking = ["checkpointing.metric_name=train:reward", "checkpointing.higher_is_better=false"]
    run = work.train(
        *ranking,
        "checkpointing.keep_top_k=2",
        "checkpointing.save_period=1",
        "grpo.max_num_steps=12",
    )
    worst = sorted(run.metrics, key=lambda row: (row["train/reward"], -row["step"]))[:2]
    assert work.saved_steps() == sorted({12, *series(worst, "step")})


def test_the_best_validated_step_is_kept_though_no_save_is_due(work):
    """Validation scores steps 7, 14 and 21 as 1, 3 and 2."""
    (held_out := work.folder / "held_out.jsonl").write_text('{"input": "held out"}\n')
    calls = work.folder / "calls"

    def score(prompts, completion_ids, **_):
        if prompts[0] != "held out":
            return [ids[0] / 100 for ids in completion_ids]
        with calls.open("a") as file:
            file.write(".")
        return [[1, 3, 2][calls.stat().st_size - 1]]

    limits = "grpo.val_period=7", "grpo.max_num_steps=23", "checkpointing.keep_top_k=1"
    work.train(f"data.validation.data_path={held_out}", *limits, reward=score)
    assert work.saved_steps() == [14, 23]


@pytest.mark.parametrize("name", ["train:rewrad", "val:reward/low_idz"])
def test_nothing_is_pruned_by_a_metric_that_does_not_exist(work, capsys, name):
    validation = "data.train.split_validation_size=2", "grpo.val_period=2"
    retention = "checkpointing.save_period=1", "checkpointing.keep_top_k=1"
    work.train(*validation, *retention, f"checkpointing.metric_name={name}")
    assert work.saved_steps() == [1, 2, 3]
    assert capsys.readouterr().err.count("No checkpoint is deleted until") == 1


@pytest.mark.parametrize(
    ("overrides", "ending"),
    [
        ([], "step 3. grpo.max_num_steps is 3."),
        (
            ["grpo.max_num_epochs=1", "grpo.num_prompts_per_step=30"],
            "step 2. The data ran out: grpo.max_num_epochs is 1, and an epoch has 64 prompts.",
        ),
        (
            [
                *("data.train.split_validation_size=2", "grpo.val_period=1"),
                *(
                    "grpo.stop_at_validation_metric=avg_length",
                    "grpo.stop_at_validation_threshold=1",
                ),
            ],
            "step 1. Validation reached grpo.stop_at_validation_threshold.",
        ),
    ],
)
def test_the_end_of_a_run_names_its_cause(work, capsys, overrides, ending):
    work.train(*overrides)
    assert f"Finished after {ending}" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["truncate", "flip", "remove"])
def test_fault_checkpoint_a_damaged_one_is_named_and_the_previous_used(work, capsys, damage):
    work.train("checkpointing.save_period=1")
    wanted = work.state_bytes()
    victim = work.checkpoints / "step_3/state/exp_avg.safetensors"
    data = victim.read_bytes()
    victim.unlink()
    if damage != "remove":
        victim.write_bytes(data[:-9] if damage == "truncate" else data[:-1] + bytes([data[-1] ^ 1]))
    capsys.readouterr()
    run = work.train("checkpointing.save_period=1")
    said = capsys.readouterr().err
    assert "exp_avg.safetensors" in said
    assert "step_2" in said
    assert work.state_bytes() == wanted
    assert series(run.metrics, "step") == [1, 2, 3]


def test_fault_resume_missing_optimizer_state_is_an_error_unless_chosen(new_workspace, capsys):
    (work := new_workspace()).train()
    (work.checkpoints / "step_3/state/exp_avg_sq.safetensors").unlink()
    with pytest.raises(samestep.InputError, match="step_3"):
        work.train("grpo.max_num_steps=4")

    (work := new_workspace()).train("checkpointing.save_optimizer=false")
    assert work.train("grpo.max_num_steps=4").checkpoint.name == "step_4"
    assert "fresh optimizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", ["grpo.seed=1", "policy.lr=1e-4", "policy.weight_decay=0.5", "loss_fn.ratio_clip_c=3"]
)
def test_a_changed_recipe_is_refused_by_key_unless_allowed(work, change):
    work.train()
    saved = work.checkpoint_bytes()
    with pytest.raises(samestep.InputError, match=change.partition("=")[0]):
        work.train(change, "grpo.max_num_steps=4")
    assert work.checkpoint_bytes() == saved
    run = work.train(change, "grpo.max_num_steps=4", "checkpointing.allow_changes=true")
    assert run.checkpoint.name == "step_4"


def test_a_run_branched_from_a_copied_checkpoint_leaves_the_first_logs_alone(work):
    first = work.train("checkpointing.save_period=1")
    shutil.copytree(work.checkpoints / "step_1", work.folder / "branch/step_1")
    branch = work.train(f"checkpointing.checkpoint_dir={work.folder / 'branch'}")
    assert series(branch.metrics, "step") == [2, 3]
    assert branch.log_dir != first.log_dir
    assert work.train().metrics == first.metrics


def test_a_validation_that_was_cut_short_is_made_up(new_workspace):
    calm, broken = new_workspace(), new_workspace()
    (fault := broken.folder / "fault").touch()
    (held_out := calm.folder / "held_out.jsonl").write_text('{"input": "held out"}\n')

    def score(prompts, completion_ids, **_):
        if prompts[0] == "held out" and fault.exists():
            raise OSError
        return [ids[0] / 100 for ids in completion_ids]

    overrides = [f"data.validation.data_path={held_out}", "grpo.val_at_end=true"]
    with pytest.raises(samestep.RunError, match="unscored"):
        broken.train(*overrides, reward=score)
    assert broken.saved_steps() == [3]
    fault.unlink()
    run, wanted = (work.train(*overrides, reward=score) for work in (broken, calm))

    accuracy = wanted.metrics[-1]["validation/accuracy"]
    assert learning_curve(broken) == learning_curve(calm)
    assert run.metrics[-1]["validation/accuracy"] == accuracy
    info = json.loads((run.checkpoint / "training_info.json").read_text())
    assert info["metrics"]["validation/accuracy"] == accuracy


def test_data_that_runs_out_under_dynamic_sampling_still_ends_with_validation(work, capsys):
    overrides = ["grpo.use_dynamic_sampling=true", "env.python.reward=rewards.py:first_is_low"]
    limits = ["grpo.max_num_epochs=1", "grpo.max_num_steps=99", "grpo.num_prompts_per_step=12"]
    validation = ["data.train.split_validation_size=4", "grpo.val_at_end=true"]
    run = work.train(*overrides, *limits, *validation)
    assert "data ran out" in capsys.readouterr().err
    assert "validation/accuracy" in run.metrics[-1]
    assert work.saved_steps() == [len(run.metrics)]
