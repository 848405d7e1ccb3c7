"""Accidents, through the real command: each ends in a clear message, and costs no checkpoint."""

import functools
import shutil
from contextlib import ExitStack

import pytest
from disks import own_disks
from launches import assert_ends, command
from safetensors.torch import load_file, save_file
from test_resume import VARIED, learning_curve
from tiny_models import edit_json
from workspace import Workspace

import samestep
from samestep._text import Text

FAILED, REFUSED = 1, 2
SAVED, LAST = 2, 6
SETTINGS = *VARIED, "checkpointing.save_period=2", "checkpointing.keep_top_k=1"
TO_THE_END = *SETTINGS, f"grpo.max_num_steps={LAST}"
FULL, READ_ONLY = "No space left on device", "Read-only file system"
PATIENT = "env.python.timeout_s=1000"
HELD_UP = """
import pathlib, time
unheld = low_ids

def low_ids(**columns):
    while pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.02)
    return unheld(**columns)
"""


@pytest.fixture
def disks(tmp_path):
    with ExitStack() as stack:
        try:
            made = stack.enter_context(own_disks(tmp_path))
        except OSError as error:
            pytest.skip(str(error))
        yield made


@pytest.fixture(scope="module")
def train(pool):
    def train(work, steps, ranks=1):
        overrides = *SETTINGS, f"grpo.max_num_steps={steps}"
        if ranks == 1:
            work.train(*overrides)
        else:
            [answer, *_] = pool.train(work, ranks, *overrides)
            assert isinstance(answer, list), answer
        return work

    return train


@pytest.fixture(scope="module")
def assert_recovers(train, tmp_path_factory, models):
    """Trains to the end, and compares with a run that had no accident."""

    @functools.cache
    def undisturbed(ranks):
        return train(Workspace(tmp_path_factory.mktemp("calm"), models("llama")), LAST, ranks)

    def assert_recovers(work, ranks=1, unlogged_rollouts=None):
        train(work, LAST, ranks)
        assert work.state_bytes() == undisturbed(ranks).state_bytes()
        assert learning_curve(work) == learning_curve(undisturbed(ranks))
        ours, wanted = (rollouts_of(w, unlogged_rollouts) for w in (work, undisturbed(ranks)))
        assert ours == wanted

    return assert_recovers


def rollouts_of(work, but_for_step):
    groups = [group for group in work.log("rollouts.jsonl") if group["step"] != but_for_step]
    return [(g["step"], g["row"], [sample["token_ids"] for sample in g["samples"]]) for g in groups]


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def holdable_rewards(work):
    """They wait for as long as the file that it returns exists."""
    with (work.folder / "rewards.py").open("a") as rewards:
        rewards.write(HELD_UP)
    return work.folder / "hold"


def assert_fails(job, status, *words):
    assert_ends(job, status)
    assert len(job.errors) == 1, job.said
    message = job.said.partition("samestep: error: ")[2]
    assert all(str(word) in message for word in words), job.said


@pytest.mark.parametrize(("ranks", "room"), [(1, 0.97), (2, 0.4)])
def test_fault_checkpoint_a_full_disk_leaves_the_old_one_whole(
    work, train, disks, launch, assert_recovers, ranks, room
):
    """There is room for the new one only if the old one goes first."""
    saved = train(work, SAVED, ranks).checkpoint_bytes()
    with disks.small(work.checkpoints, int(room * bytes_in(work.checkpoints))):
        words = command(work, *TO_THE_END, f"cluster.gpus_per_node={ranks}")
        job = launch(words, work, inside=disks.pid)
        assert_fails(job, FAILED, "Step 4 could not be saved", work.checkpoints, FULL, "intact")
    assert work.checkpoint_bytes() == saved
    assert_recovers(work, ranks)


def test_a_tokenizer_that_cannot_be_written_fails_the_save_with_no_stack(work, monkeypatch):
    def save(self, folder):
        raise OSError(FULL)

    work.train("grpo.max_num_steps=1")
    saved = work.checkpoint_bytes()
    monkeypatch.setattr(Text, "save", save)
    message = f"could not be saved: the tokenizer's files in .*: {FULL}\nEarlier checkpoints"
    with pytest.raises(samestep.RunError, match=message):
        work.train()
    assert work.checkpoint_bytes() == saved


@pytest.mark.parametrize(
    ("ranks", "on_the_disk", "kept"),
    [(2, "logs", SAVED + 1), (1, ".", SAVED)],
    ids=["logs alone", "checkpoints too"],
)
def test_a_disk_that_fills_under_the_logs_stops_the_run_which_saves_if_it_can(
    work, train, disks, launch, assert_recovers, ranks, on_the_disk, kept
):
    hold = holdable_rewards(work)
    train(work, SAVED, ranks)
    hold.touch()
    with disks.small(work.folder / on_the_disk, 1 << 20):
        words = command(work, *TO_THE_END, PATIENT, f"cluster.gpus_per_node={ranks}")
        job = launch(words, work, inside=disks.pid)
        job.until_said("Training")
        disks.fill(work.folder / "logs")
        disks.inside(hold).unlink()
        assert_fails(job, FAILED, work.folder / "logs/exp_001/rollouts.jsonl", FULL)
        assert ("Step 3 could not be saved" in job.said) == (kept == SAVED)
    assert [path.name for path in work.checkpoints.glob("*step*")] == [f"step_{kept}"]
    assert_recovers(work, ranks, unlogged_rollouts=kept if kept > SAVED else None)


@pytest.mark.parametrize(
    ("name", "key"), [("results", "checkpointing.checkpoint_dir"), ("logs", "logger.log_dir")]
)
def test_a_read_only_folder_is_refused_before_any_step(
    work, train, disks, launch, assert_recovers, name, key
):
    saved = train(work, SAVED).checkpoint_bytes()
    disks.make_read_only(work.folder / name)
    job = launch(command(work, *TO_THE_END), work, inside=disks.pid)
    assert_fails(job, REFUSED, work.folder / name, READ_ONLY, key)
    assert work.checkpoint_bytes() == saved
    assert_recovers(work)


def test_a_truncated_checkpoint_is_named_and_the_one_before_is_used(
    work, train, launch, assert_recovers
):
    kept = shutil.copytree(train(work, SAVED).checkpoints / "step_2", work.folder / "step_2")
    victim = train(work, 4).checkpoints / "step_4/state/master.safetensors"
    victim.write_bytes(victim.read_bytes()[:1000])
    damaged = work.checkpoint_bytes()
    job = launch(command(work, *TO_THE_END), work)
    assert_fails(job, REFUSED, "every checkpoint", f"{victim} has 1000 bytes", "Restore one")
    assert work.checkpoint_bytes() == damaged

    kept.rename(work.checkpoints / "step_2")
    job = launch(command(work, *TO_THE_END), work)
    assert_ends(job, 0)
    assert f"is damaged: {victim} has 1000 bytes" in job.said
    assert f"Resuming from {work.checkpoints / 'step_2'}" in job.said
    assert (work.checkpoints / "damaged_step_4").is_dir()
    assert_recovers(work)


def test_a_second_run_on_one_folder_is_refused_and_the_first_goes_on(
    work, train, launch, assert_recovers
):
    hold = holdable_rewards(work)
    saved = train(work, SAVED).checkpoint_bytes()
    hold.touch()
    first = launch(command(work, *TO_THE_END, PATIENT), work)
    first.until_said("Training")
    second = launch(command(work, *TO_THE_END), work)
    assert_fails(second, REFUSED, f"another run is using {work.checkpoints}")
    assert work.checkpoint_bytes() == saved
    hold.unlink()
    assert_ends(first, 0)
    assert [path.name for path in (work.folder / "logs").iterdir()] == ["exp_001"]
    assert_recovers(work)


def change_an_answer(work):
    path = work.folder / "rows.jsonl"
    path.write_text(path.read_text().replace('"output": "63"', '"output": "36"'))


def change_a_weight(work):
    weights = load_file(path := work.model / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(weights, path, {"format": "pt"})


def change_the_config(work):
    edit_json(work.model / "config.json", rms_norm_eps=0.1)


CHANGES = {
    change_an_answer: "data.train: its rows differ",
    change_a_weight: "policy.model_name: its weights are not those",
    change_the_config: "policy.model_name: its config.json differs",
}


@pytest.fixture
def own_model(new_workspace, models, tmp_path, train):
    return train(new_workspace(shutil.copytree(models("llama"), tmp_path / "model")), SAVED)


def test_other_data_and_another_model_under_the_same_names_are_refused(
    own_model, models, launch, assert_recovers
):
    work = own_model
    saved, rows = work.checkpoint_bytes(), (work.folder / "rows.jsonl").read_bytes()
    for change in CHANGES:
        change(work)
    job = launch(command(work, *TO_THE_END), work)
    assert_fails(job, REFUSED, *CHANGES.values(), "checkpointing.allow_changes")
    assert work.checkpoint_bytes() == saved

    (work.folder / "rows.jsonl").write_bytes(rows)
    shutil.copytree(models("llama"), work.model, dirs_exist_ok=True)
    assert_recovers(work)


@pytest.mark.parametrize("change", CHANGES)
def test_one_change_is_enough_and_once_allowed_it_is_the_runs_own(own_model, change):
    change(work := own_model)
    with pytest.raises(samestep.InputError) as refusal:
        work.train(*TO_THE_END)
    assert [line for line in CHANGES.values() if line in str(refusal.value)] == [CHANGES[change]]
    work.train(*SETTINGS, "grpo.max_num_steps=3", "checkpointing.allow_changes=true")
    assert work.train(*TO_THE_END).checkpoint.name == f"step_{LAST}"
