"""The data plane: a store in which rank 0 puts samples, and from which trainers fetch them."""

import uuid
from typing import TYPE_CHECKING, Any

from samestep._data_plane.store import Backend, Store

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

__all__ = ["Store", "join_store", "open_store"]


def open_store(settings: dict[str, Any], timeout_s: float, ranks: "Ranks | None") -> Store:
    """For rank 0. The other ranks pass the store's `settings` to `join_store`."""
    prefix = f"samestep/{uuid.uuid4().hex}/"  # Runs may share a Mooncake master.
    return join_store(settings | {"prefix": prefix, "timeout_s": timeout_s}, ranks)


def join_store(settings: dict[str, Any], ranks: "Ranks | None") -> Store:
    backend: Backend
    if settings["backend"] == "mooncake_cpu":
        from samestep._data_plane.mooncake import MooncakeBackend

        backend = MooncakeBackend(settings, ranks)
    elif ranks:
        from samestep._data_plane.tcp import TcpBackend

        backend = TcpBackend(settings, ranks)
    else:
        from samestep._data_plane.memory import MemoryBackend

        backend = MemoryBackend()
    return Store(backend, settings, ranks)
