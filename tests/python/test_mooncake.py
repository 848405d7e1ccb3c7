"""The real Mooncake as the data plane's store, always in a network namespace of the test's own."""

import os
import re
import signal
import socket
from contextlib import ExitStack

import httpx
import pytest
from hosts import lone_host
from launches import BIN, ENDLESS, LOOPBACK, assert_ends
from planes import (
    LAGGING,
    MIB,
    PLANE,
    HeldRun,
    Rank,
    assert_holds_values,
    assert_same_run,
    require_mooncake,
    train_as_two_nodes,
)
from processes import Job, has_ended, listening_addresses, read

import samestep
from samestep._data_plane import join_store, open_store
from samestep._run.reporter import Reporter

MOONCAKE = *PLANE, "data_plane.backend=mooncake_cpu"
NEMOS_SETTINGS = {
    "backend": "mooncake_cpu",
    "global_segment_size": 512 * 2**30,
    "local_buffer_size": 64 * 2**30,
    "master_address": None,
    "metadata_server": None,
}


@pytest.fixture(autouse=True)
def alone():
    require_mooncake()
    with ExitStack() as stack:
        try:
            stack.enter_context(stack.enter_context(lone_host()).entered())
        except OSError as error:
            pytest.skip(str(error))
        yield


class Master:
    """One that a user runs. It never forgets a client by itself."""

    address = "127.0.0.1:50051"
    metadata = "http://127.0.0.1:8080/metadata"

    def __init__(self, launch, work):
        flags = "--client_ttl=100000", "--enable_http_metadata_server=true"
        self.job = launch([BIN / "mooncake_master", *flags], work, kind=Job)
        self.job.until(lambda: all(accepts("127.0.0.1", port) for port in (50051, 8080, 9003)))

    def count(self, name):
        metrics = httpx.get("http://127.0.0.1:9003/metrics", trust_env=False, timeout=60).text
        return float(re.search(rf"^master_{name} (\S+)", metrics, re.MULTILINE)[1])


@pytest.fixture
def master(launch, work):
    return Master(launch, work)


def accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def pid_of(store, role):
    return store._backend._processes[role].pid


def find_master(job):
    [pid] = [pid for pid in job.pids() if b"mooncake_master\0" in read(pid, "cmdline")]
    return pid


def resident_mib(pid):
    return int(re.search(rb"VmRSS:\s*(\d+)", read(pid, "status"))[1]) / 1024


def test_nemos_sizes_hold_any_value_in_little_memory():
    with open_store(NEMOS_SETTINGS, 600, Rank(0)) as first:
        pids = [pid_of(first, role) for role in ("client", "master")]
        with join_store(first.settings, Rank(1)) as other:
            assert_holds_values(first, other)
        for step in range(40):  # 640 MiB in all.
            first.put([str(step)], [bytes([step]) * 16 * MIB])
            first.remove([str(step - 1)])
        assert sum(map(resident_mib, pids)) < 400
    assert all(map(has_ended, pids))


def test_a_local_runs_ports_are_closed_to_other_hosts(hosts):
    with hosts[0].entered(), open_store(NEMOS_SETTINGS, 600, None) as store:
        assert listening_addresses(pid_of(store, "master")) == {LOOPBACK}
        with socket.create_server(("", 0)) as control:
            rows = hosts[0].run("ss", "-Hltn").stdout.splitlines()
            ports = [int(row.split()[3].rpartition(":")[2]) for row in rows]
            assert len(ports) == 5 and all(accepts("127.0.0.1", port) for port in ports)
            with hosts[1].entered():
                reached = [port for port in ports if accepts(hosts[0].address, port)]
            assert reached == [control.getsockname()[1]]


def test_a_full_store_says_so_and_evicts_nothing(master):
    """A master at its defaults makes room by evicting whatever has no pin."""
    settings = NEMOS_SETTINGS | {"global_segment_size": 16 * MIB, "master_address": master.address}
    keys, values = [*map(str, range(40))], [os.urandom(MIB // 4) for _ in range(40)]
    with open_store(settings, 600, None) as store:
        store.put(keys, values)
        for attempt in range(20):  # Each has the master look for something to evict.
            with pytest.raises(samestep.RunError, match=r"full at 16 MiB.*global_segment_size"):
                store.put([f"large/{attempt}"], [bytes(8 * MIB)])
        assert store.get(keys) == values


@pytest.mark.parametrize("metadata", [None, Master.metadata], ids=["handshake", "metadata server"])
def test_runs_share_a_master_and_leave_nothing_in_it(master, metadata):
    settings = NEMOS_SETTINGS | {"master_address": master.address, "metadata_server": metadata}
    keys = [str(index) for index in range(50)]
    with open_store(settings, 600, Rank(0)) as lasting:
        with open_store(settings, 600, None) as brief:
            lasting.put(keys, [b"lasting"] * 50)
            brief.put(keys, [b"brief"] * 50)
            assert brief.get(keys) == [b"brief"] * 50
            assert master.count("key_count") == 100
        assert master.count("key_count") == 50
        with join_store(lasting.settings, Rank(1)) as other:
            assert other.get(keys) == [b"lasting"] * 50
    assert master.count("key_count") == master.count("total_capacity_bytes") == 0


def test_an_attached_master_that_dies_is_named_and_not_taken_for_a_missing_key(master):
    with open_store(NEMOS_SETTINGS | {"master_address": master.address}, 600, None) as store:
        store.put(["a"], [b"1"])
        master.job.kill()
        with pytest.raises(samestep.RunError, match=f"master at {master.address} has gone"):
            store.get(["a"])


def test_a_client_that_dies_is_named():
    with open_store(NEMOS_SETTINGS, 600, None) as store:
        os.kill(pid_of(store, "client"), signal.SIGKILL)
        with pytest.raises(samestep.RunError, match="Mooncake's client was killed"):
            store.put(["a"], [b"1"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_keeps_its_bits_and_its_terminal(new_workspace, capfd, ranks):
    work, expected = new_workspace(), new_workspace()
    expected.train(f"cluster.gpus_per_node={ranks}")
    run = work.train(f"cluster.gpus_per_node={ranks}", *MOONCAKE)
    assert_same_run(work, expected)
    assert "mount_segment" in (run.log_dir / "mooncake.log").read_text()
    assert ".cpp:" not in "".join(capfd.readouterr())


def test_an_attached_master_holds_only_recent_steps(work, master, monkeypatch):
    counts, on_step = [], Reporter.on_step
    monkeypatch.setattr(
        Reporter, "on_step", lambda *a: (counts.append(master.count("key_count")), on_step(*a))
    )
    work.train(*MOONCAKE, f"data_plane.master_address={master.address}", "grpo.max_num_steps=8")
    assert master.count("batch_put_start_items_total") >= 8 * max(*counts, 4)
    assert master.count("key_count") == 0


def test_a_trainer_on_another_host_fetches_its_samples(pool, new_workspace, torchrun):
    work, expected = new_workspace(), new_workspace()
    jobs = torchrun(work, 1, [MOONCAKE] * 2)
    train_as_two_nodes(pool, expected)
    for job in jobs:
        assert job.wait() == 0, job.said
        job.until(lambda job=job: not job.pids())
    assert_same_run(work, expected)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("master_address=127.0.0.1:50051", "127.0.0.1:50051 cannot be reached .*master_address"),
        ("global_segment_size=1000", "global_segment_size: must be at least"),
        ("local_buffer_size=1000", "local_buffer_size: must be at least"),
    ],
)
def test_bad_settings_are_refused_before_any_work(work, setting, cause):
    with pytest.raises(samestep.InputError, match=cause):
        work.train(*MOONCAKE, f"data_plane.{setting}")
    assert not (work.folder / "logs").exists()


def test_a_master_that_never_answers_is_refused():
    with socket.create_server(("127.0.0.1", 50051)):
        settings = NEMOS_SETTINGS | {"master_address": Master.address}
        with pytest.raises(samestep.InputError, match="gave no answer for 2 s"):
            open_store(settings, 3, None).__enter__()


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("ModuleNotFoundError", r"pip install 'samestep\[mooncake\]'"),
        ("ImportError('libibverbs.so.1')", r"libibverbs\.so\.1.*apt install"),
    ],
)
def test_a_missing_package_or_library_is_refused_with_the_remedy(work, monkeypatch, error, remedy):
    (work.folder / "mooncake.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(work.folder)
    with pytest.raises(samestep.InputError, match=remedy):
        work.train(*MOONCAKE)


def test_a_signal_to_every_process_saves_and_a_kill_leaves_no_master(work, local):
    job = local(1, *MOONCAKE, ENDLESS, "checkpointing.save_period=100000")
    job.until_said("step 2/")
    for pid in job.pids():
        if re.search(b"mooncake_(child|master)", read(pid, "cmdline")):
            os.kill(pid, signal.SIGTERM)
    job.until_said(f"step {len(work.log()) + 5}/")
    job.process.terminate()
    assert_ends(job, 128 + signal.SIGTERM)
    assert work.saved_steps() == [len(work.log())]

    job = local(1, *MOONCAKE, ENDLESS)
    job.until_said("\nstep ")
    os.kill(find_master(job), signal.SIGSTOP)
    job.process.kill()
    assert_ends(job, -signal.SIGKILL)


@pytest.mark.parametrize(
    ("number", "lag", "cause"),
    [
        (signal.SIGKILL, "async_grpo", "(was killed|has gone)"),
        (signal.SIGSTOP, "ready_first", "gave no answer"),
    ],
    ids=["killed", "frozen"],
)
def test_fault_a_lost_master_costs_no_prompt(work, local, number, lag, cause):
    run = HeldRun(work, local, 2, *MOONCAKE, *LAGGING[lag])
    [error] = run.lose(find_master(run.job), number, release=number == signal.SIGSTOP)
    assert re.search(f"Mooncake's master .*{cause}", error)
    assert work.saved_steps()[-1] == len(work.log())
    run.assert_resumes_with_each_prompt_once()
