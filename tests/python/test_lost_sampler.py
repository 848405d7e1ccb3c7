"""The trainers save their last whole step when a rank that only samples is lost."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from launches import BIN, ENDLESS, SHORT_TIMEOUT, assert_ends
from planes import APART
from workspace import series

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc")

SETTINGS = APART, ENDLESS, SHORT_TIMEOUT, "checkpointing.save_period=100000"
HANGS_AFTER_TWO_STEPS = """
import os, time

def score(completion_ids, **_):
    while os.path.exists("hang") and open("logs/exp_001/metrics.jsonl").read().count("\\n") == 2:
        open("rewards", "w").close()
        time.sleep(0.05)
    return [sum(ids) / 1000 for ids in completion_ids]
"""


@pytest.fixture
def start(launch, work):
    def start(ranks, phases, *overrides, launcher=()):
        script = Path(__file__).with_name("pausing_rank.py")
        words = "train", work.recipe, f"cluster.gpus_per_node={ranks}", *SETTINGS, *overrides
        return launch([*launcher, script, phases, *words], work)

    return start


def torchrun(ranks):
    return BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"


def strike(job, work, phase, rank, number):
    job.until((work.folder / phase).exists)
    os.kill(job.rank(rank), number)
    (work.folder / phase).unlink()


def prolong_save(job, work, seconds):
    job.until((work.folder / "saving").exists)
    time.sleep(seconds)
    (work.folder / "saving").unlink()


def assert_saved(job, work, step, lost):
    assert work.saved_steps() == [step] == series(work.log(), "step")[-1:], job.said
    told = rf"Rank {lost} .*, so rank 0 stops. Step {step} is saved"
    assert any(re.match(told, error) for error in job.errors), job.said


def test_a_sampler_killed_while_rewards_are_pending_costs_no_step(work, new_workspace, start):
    undisturbed, reward = new_workspace(), "env.python.reward=hangs.py:score"
    for each in (work, undisturbed):
        (each.folder / "hangs.py").write_text(HANGS_AFTER_TWO_STEPS)
    (work.folder / "hang").touch()
    job = start(2, "saving", reward)
    strike(job, work, "rewards", 1, signal.SIGKILL)
    prolong_save(job, work, 2)  # Longer than a rank is given to leave a run that has ended.
    assert_ends(job, 1)
    assert_saved(job, work, 2, lost=1)
    for each in (work, undisturbed):
        each.train(reward, "grpo.max_num_steps=4")
    assert work.state_bytes() == undisturbed.state_bytes() != {}


def test_torchruns_trainers_save_the_step_whose_weights_the_lost_sampler_was_taking(work, start):
    job = start(3, "refit", launcher=torchrun(3))
    strike(job, work, "refit", 2, signal.SIGKILL)
    assert job.wait() == 1
    assert work.saved_steps() == [3] == series(work.log(), "step")[-1:], job.said
    # torchrun's SIGTERM may end rank 0, with status 143, before it has named the lost rank.
    if not re.search(r"local_rank: 0\)\s+exitcode\s*: 143", job.said):
        assert_saved(job, work, 3, lost=2)


def test_a_trainer_that_freezes_during_that_save_hangs_nothing(work, start):
    job = start(3, "training,saving")
    strike(job, work, "training", 2, signal.SIGKILL)
    strike(job, work, "saving", 1, signal.SIGSTOP)
    assert_ends(job, 1)
    assert job.errors[0].startswith("Rank 1 gave no sign of life") and not work.saved_steps()
