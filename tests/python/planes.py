"""What every store of the data plane must do, and a run in which something is lost mid-step."""

import json
import os
import random
import time
from ctypes.util import find_library
from importlib.util import find_spec

import pytest
from launches import SHORT_TIMEOUT, assert_ends
from workspace import series

PLANE = ("data_plane.enabled=true",)
MIB = 2**20
APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"
CORRECTED = "loss_fn.use_importance_sampling_correction=true"
LAGGING = {
    "async_grpo": ("grpo.async_grpo.enabled=true", CORRECTED),
    **{
        name: (
            f"async_rl={{sampler: {{name: {name}, max_staleness_versions: 1}}}}",
            *("async_rl.min_groups_for_streaming_train=2", "async_rl.max_inflight_prompts=8"),
            CORRECTED,
        )
        for name in ("windowed", "ready_first")
    },
}
ONE_EPOCH = "grpo.max_num_epochs=1", "grpo.max_num_steps=1000", "data.shuffle=false"
HELD_REWARD = """
import os, time

def score(completion_ids, output, **_):
    while output[0] == "30" and not os.path.exists({release!r}):
        open({release!r} + ".wanted", "w").close()
        time.sleep(0.01)
    return [sum(ids) / 1000 for ids in completion_ids]
"""


class Rank:
    """Stands in for a run's ranks, so that one process can hold a store's both ends."""

    def __init__(self, rank):
        self.rank = rank

    def find_address(self):
        return "127.0.0.1"

    def check(self):
        pass


def assert_holds_values(first, other):
    """Rank 0 puts and removes, and another rank reads."""
    sizes = [1, MIB - 4, MIB - 1, MIB, MIB + 1, 40 * MIB + 3, *range(2, 1200)]
    values = [random.Random(size).randbytes(size) for size in sizes]
    keys = [f"7/{index}" for index in range(len(values))]
    first.put(keys, values)
    assert other.get(["none", *keys[::-1], "7/5/1"]) == [None, *values[::-1], None]
    first.remove(keys[1:])
    assert other.get(keys[:8]) == first.get(keys[:8]) == [values[0], *[None] * 7]
    first.remove(keys[:1])


def train_as_two_nodes(pool, work):
    """On this host. The order in which gradients are added follows the nodes."""
    on_one_host = {rank: {"LOCAL_WORLD_SIZE": 2} for rank in range(2)}
    pool.train(work, 2, "cluster.gpus_per_node=1", "cluster.num_nodes=2", env=on_one_host)


def assert_same_run(work, expected):
    assert work.state_bytes() and work.state_bytes() == expected.state_bytes()
    assert series(work.log(), "train/loss") == series(expected.log(), "train/loss") != []
    stored = series(work.log(), "data_plane/stored_bytes")
    assert len(stored) == len(work.log()) and min(stored) > 0


class HeldRun:
    """Samples ahead on a rank of its own, and waits for the reward of a row in its eighth step."""

    def __init__(self, work, local, ranks, *settings):
        self._work, self._release = work, work.folder / "release"
        (work.folder / "held.py").write_text(HELD_REWARD.format(release=str(self._release)))
        self._settings = *settings, *ONE_EPOCH, "env.python.reward=held.py:score"
        self.job = local(
            ranks, *self._settings, APART, SHORT_TIMEOUT, "checkpointing.save_period=2"
        )
        self.job.until(self._release.with_suffix(".wanted").exists)
        self.job.until(work.saved_steps)

    def lose(self, pid, number, release=False):
        """Gives the errors with which the run ends."""
        os.kill(pid, number)
        lost_at = time.monotonic()
        if release:
            self._release.touch()
        assert_ends(self.job, -number if pid == self.job.pid else 1)
        assert ".py(" not in self.job.said, self.job.said  # A stack, as the bindings give it.
        print(f"The run ended after {time.monotonic() - lost_at:.1f} s: {self.job.errors}")
        return self.job.errors

    def assert_resumes_with_each_prompt_once(self):
        work = self._work
        saved = work.saved_steps()[-1]
        self._release.touch()
        assert work.train(*self._settings).finished
        last = work.saved_steps()[-1]
        assert saved < last and series(work.log(), "step") == list(range(1, last + 1))
        trained = series(work.log("rollouts.jsonl"), "row")
        has_dropped = any(work.folder.glob("logs/*/dropped.jsonl"))
        dropped = series(work.log("dropped.jsonl"), "row") if has_dropped else []
        info = json.loads((work.checkpoints / f"step_{last}/training_info.json").read_text())
        assert len(trained) == 4 * last
        # Drops are recorded with a step, so those after the last one are still to come.
        to_come = [*info["backlog"], *range(64 * info["current_epoch"] + info["epoch_offset"], 64)]
        assert sorted(trained + dropped + to_come) == list(range(64))
        assert len(to_come) < 4


def require_mooncake():
    if not find_spec("mooncake"):
        pytest.skip("the extra samestep[mooncake] is not installed")
    if missing := [name for name in ("ibverbs", "numa", "curl") if not find_library(name)]:
        pytest.skip(f"Mooncake needs the system's lib{missing[0]}")
