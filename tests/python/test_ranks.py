"""Starting, joining, stopping and losing ranks, in real processes.

A launch costs seconds, so each test takes its run through several things.
"""

import os
import re
import resource
import signal
import sys
import time
import uuid
from contextlib import suppress

import pytest
from launches import ENDLESS, LOOPBACK, SHORT_TIMEOUT, TIMEOUT_S, assert_ends, command
from planes import APART, PLANE, require_mooncake
from processes import Job, listening_addresses
from rank_pool import free_port
from workspace import series

import samestep
from samestep._ranks import ranks as ranks_module
from samestep._ranks.network import store_host
from samestep._ranks.world import World, describe_unused_launcher, find_world, first_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc")


@pytest.fixture
def script(launch, work):
    """Runs Python that calls `train`."""

    def start(source, **variables):
        preamble = (
            "import samestep\n"
            "def train(*overrides, **options):\n"
            "    return samestep.train('tiny.yaml', overrides, **options)\n"
        )
        (path := work.folder / f"script_{uuid.uuid4().hex}.py").write_text(preamble + source)
        return launch([path], work, **variables)

    return start


def assert_saved_last_step(work):
    assert work.saved_steps()[-1] == work.log()[-1]["step"]


# Local ranks


def test_local_ranks_listen_on_loopback_and_a_signal_to_any_of_them_saves(work, local):
    notice = "policy.generation.vllm_cfg.pipeline_parallel_size=2"
    for targets, number in [
        ((0,), signal.SIGINT),
        ((1,), signal.SIGTERM),
        ((0, 1), signal.SIGTERM),
    ]:
        job = local(2, ENDLESS, notice, "checkpointing.save_period=100000")
        job.until_said("\nstep ")
        ranks = job.pid, job.rank(1)
        assert [listening_addresses(pid) for pid in ranks] == [{LOOPBACK}] * 2
        for target in targets:
            with suppress(ProcessLookupError):  # The first signal may have ended both.
                os.kill(ranks[target], number)
        assert_ends(job, 128 + number)
        assert_saved_last_step(work)
        assert not job.errors
        assert job.said.count("data-parallel") == 1
        assert len(set(job.said.splitlines())) == len(job.said.splitlines())
    assert len(work.saved_steps()) == 3
    assert series(work.log(), "step") == list(range(1, work.saved_steps()[-1] + 1))


def test_the_deadline_exits_75_and_a_failed_reward_saves(work, local):
    assert_ends(local(2, "checkpointing.checkpoint_must_save_by=00:00:00:01"), 75)
    assert work.saved_steps() == [1]
    with (work.folder / "rewards.py").open("a") as source:
        source.write(
            "def low_ids(completion_ids, **_):\n"
            "    assert len(open('logs/exp_001/metrics.jsonl').readlines()) < 2, 'worn out'\n"
            "    return [sum(ids) for ids in completion_ids]\n"
        )
    job = local(2, "checkpointing.allow_changes=true")
    assert_ends(job, 1)
    assert len(job.errors) == 1 and "worn out" in job.said
    assert work.saved_steps() == [1, 2]


def test_a_rank_lost_between_steps_is_reported_once(work, local):
    with (work.folder / "rewards.py").open("a") as source:
        source.write(
            "import time\n"
            "def low_ids(completion_ids, **_):\n"
            "    if open('logs/exp_001/metrics.jsonl').read():\n"
            "        open('waiting', 'w').close()\n"
            "        time.sleep(600)\n"
            "    return [sum(ids) for ids in completion_ids]\n"
        )
    job = local(2, "checkpointing.save_period=100000")
    job.until((work.folder / "waiting").exists)
    os.kill(job.rank(1), signal.SIGKILL)
    assert_ends(job, 1)
    assert job.said.count("Rank 1 was killed") == len(job.errors) == 1, job.said


def test_a_follower_that_cannot_write_leaves_earlier_checkpoints_intact(work, local):
    job = local(2, ENDLESS, "checkpointing.save_period=1")
    job.until_said("step 2/")
    resource.prlimit(job.rank(1), resource.RLIMIT_FSIZE, (20_000, 20_000))
    assert_ends(job, 1)
    [error] = job.errors
    last = work.saved_steps()[-1]
    assert error.startswith(f"Step {last + 1} could not be saved: On rank 1: ")
    assert not list(work.checkpoints.glob("tmp_*"))
    assert series(work.train(f"grpo.max_num_steps={last + 1}").metrics, "step")[-1] == last + 1


def test_bad_input_exits_2_with_one_message_whichever_rank_sees_it(work, launch, local):
    job = local(3, "data.train.data_path=missing.jsonl")
    assert_ends(job, 2)
    assert len(job.errors) == 1 and "missing.jsonl" in job.errors[0]

    # Rank 1 alone finds another version of the package first on its path.
    (info := work.folder / "other/samestep-9.9.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: samestep\nVersion: 9.9\n")
    (work.folder / "sitecustomize.py").write_text(
        "import sys\nif '\"rank\": 1,' in str(sys.orig_argv): sys.argv.insert(2, 'other')\n"
    )
    job = launch(command(work, "cluster.gpus_per_node=3"), work, Job, PYTHONPATH=work.folder)
    assert_ends(job, 2)
    [error] = job.errors
    assert error.startswith("On rank 1: this is Samestep 9.9")


TRAIN_TWICE = """
import os, signal, threading, time, torch
from processes import read, wait_until

def state():
    files = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
    names = [read("self", f"task/{n}/comm").decode() for n in os.listdir("/proc/self/task")]
    return {
        "sockets": sum("socket:" in path for path in files),
        "threads": threading.enumerate(),
        "torch's threads": [name for name in names if "gloo" in name or "tcpstore" in name],
        "cores": torch.get_num_threads(),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }

from samestep._run.reporter import Reporter
on_step = Reporter.on_step
Reporter.on_step = lambda *a: (print("threads", torch.get_num_threads()), on_step(*a))

from samestep._text.renderer import RENDERER
RENDERER.start()  # One serves every run and Model of a process.

def reward(completion_ids, **_):
    return [slowly(sum(ids)) for ids in completion_ids]

before = state()
for steps in 1, 2:
    run = train("cluster.gpus_per_node=2", f"grpo.max_num_steps={steps}", OPTIONS, reward=reward)
    print("steps", [row["step"] for row in run.metrics])
    wait_until(lambda: state() == before)  # A thread that has been told to end takes a moment.
try:
    train("cluster.gpus_per_node=2", "grpo.max_num_steps=10000", OPTIONS, reward=reward)
except samestep.RunError as error:
    print("caught", error)
wait_until(lambda: state() == before)
"""


def test_train_works_again_outlasts_the_timeout_and_raises_for_a_frozen_rank(script):
    slowly = (
        "import os, time\n"
        "def slowly(value):\n"
        "    if not os.path.exists('slept'):\n"
        "        open('slept', 'w').close()\n"
        f"        time.sleep({TIMEOUT_S + 1})\n"
        "    return value\n"
    )
    source = slowly + TRAIN_TWICE.replace("OPTIONS", repr(SHORT_TIMEOUT))
    job = script(source)
    job.until_said("step 3/")
    os.kill(job.rank(1), signal.SIGSTOP)
    assert_ends(job, 0)
    assert "steps [1]" in job.said and "steps [1, 2]" in job.said
    assert "caught Rank 1 gave no sign of life" in job.said
    [threads] = set(re.findall(r"threads (\d+)", job.said))
    assert int(threads) <= max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize(
    ("victim", "number"),
    [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL), (0, signal.SIGSTOP)],
    ids=["kill 1", "freeze 1", "kill 0", "freeze 0"],
)
def test_fault_every_rank_names_the_one_that_is_lost(work, local, victim, number):
    job = local(3, ENDLESS, SHORT_TIMEOUT, "checkpointing.save_period=2")
    job.until_said("step 3/")
    pids = {0: job.pid, 1: job.rank(1), 2: job.rank(2)}
    os.kill(pids.pop(victim), number)
    lost_at = time.monotonic()
    job.until(lambda: not {*pids.values()} & {*job.pids()})
    assert time.monotonic() - lost_at < TIMEOUT_S * max(1, os.getloadavg()[0] / os.cpu_count())
    for rank in pids:
        assert re.search(rf"error: Rank {victim} .*, so rank {rank} stops", job.said), job.said
    assert len(job.errors) == 2
    if victim == 0:
        job.process.send_signal(signal.SIGCONT)
    assert_ends(job, -number if (victim, number) == (0, signal.SIGKILL) else 1)
    steps = work.saved_steps()[-1] + 1
    assert series(work.train(f"grpo.max_num_steps={steps}").metrics, "step")[-2:] == [
        steps - 1,
        steps,
    ]


@pytest.mark.parametrize(
    ("victim", "number"), [(1, signal.SIGKILL), (2, signal.SIGSTOP)], ids=["trainer", "sampler"]
)
def test_fault_an_async_run_that_loses_a_rank_trains_each_prompt_once(work, local, victim, number):
    asynchronous = "grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=true"
    job = local(3, ENDLESS, SHORT_TIMEOUT, "checkpointing.save_period=2", APART, *asynchronous)
    job.until_said("step 3/")
    os.kill(job.rank(victim), number)
    assert_ends(job, 1)
    assert len(job.errors) == 2 and all(error.startswith(f"Rank {victim} ") for error in job.errors)
    work.train("grpo.max_num_steps=16", *asynchronous)
    rows = [group["row"] for group in work.log("rollouts.jsonl") if group["step"] <= 16]
    assert sorted(rows) == list(range(64))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_starting_hangs_nothing(local, victim):
    job = local(2)
    follower = job.until(lambda: job.rank(1))
    os.kill(follower if victim else job.pid, signal.SIGKILL)
    assert_ends(job, 1 if victim else -signal.SIGKILL)
    [error] = job.errors
    assert re.match(rf"Rank {victim} (was killed|has gone)", error)


# torchrun


def test_one_run_spans_two_hosts_and_names_a_rank_that_is_lost(new_workspace, models, torchrun):
    work = new_workspace(models("qwen3_moe", num_local_experts=8))
    settings = (
        *(ENDLESS, "policy.expert_parallel_size=4", "policy.moe_dispatcher=hybridep"),
        *("policy.hybridep.ranks_per_domain=2", "policy.generation.stop_strings=[a,b,c]"),
    )
    jobs = torchrun(work, 2, [settings] * 2)
    jobs[0].until_said("step 3/")
    os.kill(jobs[1].rank(3), signal.SIGKILL)
    for job in jobs:
        assert job.wait() == 1
        job.until(lambda job=job: not job.pids())
    assert set(series(work.log(), "train/max_logprob_gap")) == {0}
    assert min(series(work.log(), "moe/cross_domain_bytes")) > 0
    assert "step 1/" not in jobs[1].said
    errors = jobs[0].errors + jobs[1].errors
    assert len(errors) == 3 and all(error.startswith("Rank 3 ") for error in errors), errors
    assert "frame #" not in jobs[0].said + jobs[1].said


@pytest.mark.parametrize("store", ["simple", "mooncake_cpu"])
def test_across_hosts_every_port_is_on_the_jobs_interface(work, hosts, launch, store):
    if store != "simple":
        require_mooncake()
    settings = ENDLESS, "cluster.num_nodes=2", *PLANE, f"data_plane.backend={store}"
    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500}
    jobs = [
        launch(command(work, *settings), work, inside=host.pid, RANK=rank, **meeting)
        for rank, host in enumerate(hosts)
    ]
    jobs[0].until_said("step 2/")
    for host in hosts:
        ports = [line.split()[3] for line in host.run("ss", "-Hltn").stdout.splitlines()]
        assert any(port.startswith(host.address) for port in ports)
        assert all(re.match(rf"{host.address}:|127\.0\.0\.1:|.*%link0:", x) for x in ports), ports


def test_a_host_name_that_means_loopback_needs_an_interface(hosts, monkeypatch):
    world = World(0, 2, 1, "localhost", 29500, "srun")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with hosts[0].entered():
        with pytest.raises(samestep.InputError, match="Set GLOO_SOCKET_IFNAME"):
            store_host(world)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "link0")
        assert store_host(world) == hosts[0].address


def assert_all_refuse(jobs, cause):
    for job in jobs:
        job.wait()
        assert re.search(r"exitcode *: 2 ", job.said), job.said
        [error] = job.errors
        assert cause in error


def test_hosts_that_disagree_on_the_cluster_both_refuse(work, torchrun):
    jobs = torchrun(work, 1, [(), ("cluster.num_nodes=3",)])
    assert_all_refuse(jobs, "torchrun started 2 ranks, but cluster.gpus_per_node x")


def test_a_checkpoint_folder_that_one_host_cannot_see_is_refused(work, torchrun):
    work.checkpoints.mkdir()
    hide = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none results && exec "$@"', "sh"
    jobs = torchrun(work, 1, [(), ()], prefixes=[(), hide])
    assert_all_refuse(jobs, "checkpointing.checkpoint_dir must be a folder that every host sees")


TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "first", "MASTER_PORT": "29500"}


def test_torchruns_variables():
    assert find_world(2, 2, TORCHRUN) == World(3, 4, 2, "first", 29500, "torchrun")
    assert find_world(2, 2, TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}).on_host == 4
    assert find_world(2, 2, SRUN | TORCHRUN).launcher == "torchrun"
    launched = TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}
    assert find_world(1, 1, launched) is None
    assert describe_unused_launcher(launched) and not describe_unused_launcher({})
    assert "is 3 x 2" in find_world(3, 2, TORCHRUN).mismatch


# Slurm

SRUN = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": "3",
}


def test_sruns_variables():
    world = find_world(2, 2, SRUN)
    assert world == World(3, 4, 2, "gpu07", world.port, "srun")
    others = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "813"}, {"SLURM_JOB_ID": "67108863"}]
    ports = {find_world(2, 2, SRUN | other).port for other in others}
    assert len(ports) == 4 and all(1024 < port < 32768 for port in ports)
    chosen = find_world(2, 2, SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"})
    assert (chosen.host, chosen.port) == ("head", 1234)
    assert find_world(4, 1, SRUN).on_host == 2
    assert find_world(4, 1, SRUN | {"SLURM_STEP_NUM_NODES": "1"}).host == "127.0.0.1"
    assert find_world(1, 1, SRUN) is None


@pytest.mark.parametrize("more", [{}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_or_a_single_task_starts_its_own_ranks(more):
    batch = {"SLURM_JOB_ID": "812", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    assert find_world(4, 1, batch | more) == World(0, 4, 4, "127.0.0.1", 0)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b", "a"), ("gpu[03-05,9],login", "gpu03"), ("r[1-2]n[08,10].x,y[1-3]", "r1n08.x")],
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({}, "torchrun or srun must start the 4 ranks"),
        (TORCHRUN | {"RANK": "4"}, "RANK must be a whole number below 4"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "MASTER_ADDR must name"),
        (TORCHRUN | {"MASTER_PORT": "http"}, "MASTER_PORT must be a whole number"),
        (SRUN | {"SLURM_PROCID": "-1"}, "SLURM_PROCID must be"),
        (SRUN | {"SLURM_STEP_NODELIST": ""}, "MASTER_ADDR must name"),
    ],
)
def test_bad_variables_are_named(env, cause):
    with pytest.raises(samestep.InputError, match=cause):
        find_world(2, 2, env)


TRAIN_AS_TASK = f"""
from samestep._ranks import watchdog
settings = "cluster.gpus_per_node=2", "{SHORT_TIMEOUT}"
try:
    train(*settings, "data.train.data_path=missing.jsonl")
except samestep.InputError as error:
    print("refused", error)
print("run", train(*settings))
for _ in range(2):
    try:
        train(*settings, "{ENDLESS}")
    except samestep.RunError as error:
        print("caught", error)
    watchdog._LATE_START_S = 0
"""


def test_sruns_tasks_share_a_refusal_a_result_and_a_loss_without_exiting(script):
    step = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    first, second = (script(TRAIN_AS_TASK, **step | {"SLURM_PROCID": rank}) for rank in (0, 1))
    first.until_said("step 5/")
    assert listening_addresses(first.pid) == {LOOPBACK}
    second.process.send_signal(signal.SIGSTOP)
    assert_ends(first, 0)
    assert re.search("refused On rank 0: .*missing.jsonl", second.said)
    ours, theirs = (re.search("^run .*", job.said, re.MULTILINE)[0] for job in (first, second))
    assert ours == theirs and "finished=True" in ours
    assert "caught Rank 1 gave no sign of life" in first.said
    assert "caught Rank 1 did not join the run" in first.said


@pytest.mark.parametrize(
    ("launcher", "variables", "share"),
    [
        (None, {}, 2),
        (None, {"OMP_NUM_THREADS": "8"}, 8),
        ("torchrun", {"OMP_NUM_THREADS": "1"}, 3),
        ("srun", {"SLURM_CPUS_PER_TASK": "8"}, 8),
    ],
)
def test_ranks_divide_the_cores_unless_those_were_chosen(monkeypatch, launcher, variables, share):
    counts = [8]  # Torch's own choice, on 12 logical cores.
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(ranks_module, "count_cores", lambda: 12)
    monkeypatch.setattr("torch.get_num_threads", lambda: counts[-1])
    monkeypatch.setattr("torch.set_num_threads", counts.append)
    with ranks_module._share_of_cores(World(0, 8, 4, "first", 1, launcher)):
        assert counts[-1] == share
    assert counts[-1] == 8
