"""The gates can fail: rows of the matrix under the faults of faulty_rank.py."""

import re

import faulty_rank
import pytest
from forked_jobs import ForkedJob
from gates import runner
from gates.rows import ROWS, Trial
from rank_pool import free_port
from test_matrix import on_stand_in

from samestep._logs.gates import judge
from samestep._logs.series import load_metrics


@pytest.fixture
def train(tmp_path):
    """Gives the trial, and rank 0's job once it has exited with 1."""
    jobs = []

    def train(fault, name, *overrides):
        trial = Trial(ROWS[name], "tiny", tmp_path, overrides)
        runner.write_model(trial.generated_model, trial.row.family)
        ranks = trial.load().cluster["gpus_per_node"]
        command = faulty_rank.__file__, fault, "train", trial.row.recipe
        meeting = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in range(ranks):
            jobs.append(ForkedJob([*command, *trial.overrides], tmp_path, RANK=rank, **meeting))
        assert jobs[0].wait() == 1, jobs[0].said
        return trial, jobs[0]

    yield train
    for job in jobs:
        job.kill()


def red_gates(job):
    assert not job.errors
    return set(re.findall(r"^FAIL  (\w+):", job.said, re.MULTILINE))


def test_one_skipped_refit(train):
    trial, job = train("skipped_refit", "non_colocated", "policy.lr=2e-3")
    assert red_gates(job) == {"gap", "max_mpe"}
    gaps = load_metrics(trial.folder / "logs")["train/max_logprob_gap"]
    assert [gap > 0 for gap in gaps.values()] == [False, True, False]


def test_a_stale_sampler_in_an_asynchronous_row(train, tmp_path):
    _, job = train("stale_sampler", "non_colocated_async_gym", *on_stand_in(tmp_path))
    assert red_gates(job) == {"fresh_gap"}


def test_a_stale_sampler_in_the_mxfp8_row(train):
    apart = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
    as_at_real_size = "policy.lr=2e-3"
    overrides = apart, "policy.expert_parallel_size=1", as_at_real_size
    _, job = train("skipped_refit", "nano_mxfp8_rollouts", *overrides)
    assert "steady_kl" in red_gates(job)


def test_a_misplaced_shard(train, pool, tmp_path):
    # On two ranks the tensor group would be the one that carries rank 0's commands too.
    twice = "policy={tensor_parallel_size: 4, generation: {tensor_parallel_size: 2}}"
    trial, job = train("swapped_shards", "colocated_reshard", "cluster.gpus_per_node=4", twice)
    assert red_gates(job) == {"gap", "max_mpe"}
    elsewhere = "checkpointing.enabled=false", f"logger.log_dir='{tmp_path}/sound'"
    sound = pool.train(trial.row, 4, *trial.overrides, *elsewhere)[0]
    assert all(verdict.passed for verdict in judge(trial.load().gates, sound).values())


def test_temperature_on_one_side(train):
    # With the row's 0.8 only the gap shows it: NeMo RL's gate allows an error of a tenth.
    _, job = train("trainer_without_temperature", "topp_topk", "policy.generation.temperature=0.6")
    assert red_gates(job) == {"gap", "max_mpe"}


def test_a_refit_that_is_scrambled_on_the_way_ends_the_run(train):
    _, job = train("scrambled_refit", "non_colocated")
    [error] = job.errors
    assert "wrong checksum" in error and "step 1/" not in job.said
