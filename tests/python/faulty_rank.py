"""The samestep command as one rank, with a fault put in from outside: FAULT train RECIPE ..."""

import os
import sys
from unittest import mock

import torch
from torch._C import _distributed_c10d as c10d

from samestep._commands.main import main
from samestep._ranks.network import Network


class Tapped(c10d.ProcessGroup):
    """Shows `tap` all that arrives."""

    def __init__(self, group, tap):
        super().__init__(group.rank(), group.size())
        self._group, self._tap = group, tap

    def all_to_all_single(self, arrived, *rest):
        work = self._group.alltoall_base(arrived, *rest)
        work.wait()
        self._tap(arrived)
        return work

    def all_gather_single(self, *arguments):
        return self._group._allgather_base(*arguments)

    alltoall_base, _allgather_base = all_to_all_single, all_gather_single  # In older torches.


def tap_the_sampler(tap):
    """The only floats that a sampler on a rank of its own receives are weights."""
    register, alive = c10d._register_process_group, []

    def register_tapped(name, group):
        alive.append(Tapped(group, tap))
        register(name, alive[-1])

    if os.environ["RANK"] == "1":
        mock.patch.object(c10d, "_register_process_group", register_tapped).start()


def stale_sampler():
    skipped_refit(is_skipped=lambda number: number > 1)


def skipped_refit(is_skipped=lambda number: number == 2):
    """After the second refit the sampler has the first one's weights, and their checksums."""
    refits = []  # Of each, its one bucket and then its checksums.

    def tap(arrived):
        if arrived.is_floating_point():
            refits.append([])
        if refits and (place := len(refits[-1])) < 2:
            if is_skipped(len(refits)):
                arrived.copy_(refits[0][place])
            refits[-1].append(arrived.clone())

    tap_the_sampler(tap)


def scrambled_refit():
    """The right values, one place along."""

    def tap(arrived):
        if arrived.is_floating_point():
            arrived.view(torch.int32).copy_(arrived.view(torch.int32).roll(1))

    tap_the_sampler(tap)


def swapped_shards():
    """In the first of two tensor groups, each rank stands where the other's shard belongs."""
    make_group = Network.make_group

    def swap(self, partition, device):
        swapped = [[1, 0], [2, 3]] if partition == [[0, 1], [2, 3]] else partition
        return make_group(self, swapped, device)

    Network.make_group = swap


def trainer_without_temperature():
    """Rank 1 samples as rank 0 asks, but trains by the recipe that it was given."""
    broadcast_job = Network.broadcast_job

    def forget(self, job):
        job = broadcast_job(self, job)
        job["config"]["policy"]["generation"]["temperature"] = 1.0
        return job

    Network.broadcast_job = forget


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
