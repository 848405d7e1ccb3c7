"""The ranks that rank 0 starts on its own host, when there is no launcher."""

import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, replace

from samestep._processes import Child, describe_loss
from samestep._ranks.world import World


class LocalRanks:
    def __init__(self) -> None:
        self._children: dict[int, Child] = {}

    def start(self, entry: str, world: World, timeout_s: float, message: object) -> None:
        """Each is sent the `message` in private, and not through the store that ranks meet at."""
        for rank in range(1, world.size):
            fields = asdict(replace(world, rank=rank))
            # A rank notices by itself that rank 0 has died, and says so before it exits.
            self._children[rank] = Child(
                entry, fields, timeout_s, has_channel=True, dies_with_parent=False
            )
        for child in self._children.values():
            with suppress(OSError):  # The watchdog reports one that has gone.
                child.channel.send(message)

    def find_lost(self) -> dict[int, str]:
        """Describes each rank that has exited with an error."""
        return {
            rank: f"Rank {rank} {describe_loss(status)}"
            for rank, child in self._children.items()
            if (status := child.poll())
        }

    def stop(self, wait_s: float, silent: Container[int] = ()) -> None:
        """The `silent` ranks will not end by themselves, so they are not waited for."""
        deadline = time.monotonic() + wait_s
        for rank, child in self._children.items():
            child.stop(0 if rank in silent else deadline - time.monotonic())
