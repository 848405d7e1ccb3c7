"""The data plane: a store in which rank 0 puts samples, and from which trainers fetch them."""

import uuid
from typing import TYPE_CHECKING, Any

from samestep._data_plane.store import Backend, Store

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

__all__ = ["Store", "join_store", "open_store"]


def open_store(settings: dict[str, Any], timeout_s: float, ranks: "Ranks | None") -> Store:
    """On rank 0. The store's `directions` lead the other ranks to it."""
    prefix = f"samestep/{uuid.uuid4().hex}/"  # Runs may share a Mooncake master.
    return join_store(settings | {"prefix": prefix, "timeout_s": timeout_s}, ranks)


def join_store(directions: dict[str, Any], ranks: "Ranks | None") -> Store:
    backend: Backend
    if directions["backend"] == "mooncake_cpu":
        from samestep._data_plane.mooncake import Mooncake

        backend = Mooncake(directions, ranks)
    elif ranks:
        from samestep._data_plane.served import Served

        backend = Served(directions, ranks)
    else:
        from samestep._data_plane.held import Held

        backend = Held()
    return Store(backend, directions, ranks)
