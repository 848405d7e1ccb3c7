"""The built-in store, alone and in runs. test_mooncake.py has the other."""

import re
import signal
import sys
import threading

import pytest
from launches import LOOPBACK
from planes import (
    LAGGING,
    PLANE,
    HeldRun,
    Rank,
    assert_holds_values,
    assert_same_run,
    train_as_two_nodes,
)
from processes import listening_addresses
from test_layouts import layout
from workspace import series

import samestep
from samestep._data_plane import join_store, open_store
from samestep._data_plane.memory import MemoryBackend
from samestep._data_plane.tcp import TcpBackend
from samestep._run.reporter import Reporter

SIMPLE = {"backend": "simple"}
REPLAY = "policy.router_replay.enabled=true"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc")


def test_one_rank_holds_values_itself():
    with open_store(SIMPLE, 600, None) as store:
        assert_holds_values(store, store)
        assert store._backend.pieces == {}


def test_another_rank_reads_values_of_any_size_until_rank_0_has_gone():
    first = open_store(SIMPLE, 600, Rank(0)).__enter__()
    with join_store(first.settings, Rank(1)) as other:
        try:
            assert_holds_values(first, other)
            assert first._backend._store.num_keys() == 0
        finally:
            first.__exit__()
        with pytest.raises(samestep.RunError, match=r"store at 127.0.0.1:\d+ has gone"):
            other.get(["7/0"])
    with pytest.raises(samestep.InputError, match=r"store at 127.0.0.1:\d+ cannot be reached"):
        join_store(first.settings, Rank(1)).__enter__()


def test_a_call_that_hangs_is_given_up_and_freed(monkeypatch):
    monkeypatch.setattr(TcpBackend, "get", lambda self, keys: self._store.get("never put"))
    threads = set(threading.enumerate())
    with open_store(SIMPLE, 0.5, Rank(0)) as store:
        store._backend._store.set_timeout(store._backend._store.timeout * 100)
        for call in (lambda: store.get(["a"]), lambda: store.put(["a"], [b"1"])):
            with pytest.raises(samestep.RunError, match=r"gave no answer .*cluster\.timeout_s"):
                call()
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize("lag", [(), LAGGING["async_grpo"]], ids=["in step", "lagging"])
def test_one_rank_keeps_its_bits_and_the_store_only_recent_steps(new_workspace, monkeypatch, lag):
    work, expected = new_workspace(), new_workspace()
    settings = "grpo.max_num_steps=8", "policy.generation.ignore_eos=true", *lag
    expected.train(*settings)
    stores, counts, on_step = [], [], Reporter.on_step
    monkeypatch.setattr(MemoryBackend, "start", lambda self, _: stores.append(self) or {})
    monkeypatch.setattr(
        Reporter, "on_step", lambda *a: (counts.append(set(stores[0].pieces)), on_step(*a))
    )
    work.train(*settings, *PLANE)
    assert_same_run(work, expected)
    assert not any(now & later for now, later in zip(counts, counts[3:], strict=False))


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("llama", 2, ()),
        ("qwen3_moe", 4, (REPLAY, *layout(pipeline=2, expert=2))),
        ("qwen3_moe", 2, (REPLAY, *layout(tensor=2))),
    ],
    ids=["replicas", "routes to stages", "routes to tensor ranks"],
)
def test_ranks_keep_their_bits(pool, new_workspace, models, family, ranks, settings):
    work, expected = (new_workspace(models(family)) for _ in range(2))
    for each, more in (expected, ()), (work, PLANE):
        answer = pool.train(each, ranks, *settings, *more)[0]
        assert isinstance(answer, list), answer
    assert_same_run(work, expected)


def test_the_plane_may_be_switched_on_resume(new_workspace):
    work, expected = new_workspace(), new_workspace()
    expected.train()
    work.train("grpo.max_num_steps=1")
    work.train("grpo.max_num_steps=2", *PLANE)
    assert len(series(work.train().metrics, "data_plane/stored_bytes")) == 1
    assert work.state_bytes() == expected.state_bytes()


def test_a_trainer_on_another_host_fetches_its_samples(pool, new_workspace, torchrun):
    work, expected = new_workspace(), new_workspace()
    train_as_two_nodes(pool, expected)
    by_name = "env", "GLOO_SOCKET_IFNAME=link0"
    for job in torchrun(work, 1, [PLANE] * 2, prefixes=[by_name, ()]):
        assert job.wait() == 0, job.said
    assert_same_run(work, expected)


@pytest.mark.parametrize(
    ("victim", "lag"),
    [(1, "ready_first"), (2, "windowed"), (0, "async_grpo")],
    ids=["trainer", "sampler", "store"],
)
def test_fault_a_lost_rank_costs_no_prompt(work, local, victim, lag):
    run = HeldRun(work, local, 3, *PLANE, *LAGGING[lag])
    pids = [run.job.pid, run.job.rank(1), run.job.rank(2)]
    assert [listening_addresses(pid) for pid in pids] == [{LOOPBACK}] * 3
    errors = run.lose(pids[victim], signal.SIGKILL)
    assert len(errors) == 2 and all(re.match(f"Rank {victim} ", error) for error in errors), errors
    run.assert_resumes_with_each_prompt_once()
