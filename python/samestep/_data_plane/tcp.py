"""The built-in store of several ranks: a TCPStore that rank 0 serves.

It is separate from the rendezvous store, so that heartbeats never queue behind samples.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep._data_plane.store import Backend
from samestep._errors import InputError, RunError
from samestep._ranks import sockets
from samestep._ranks.network import connect_to_store, serve_store
from samestep._ranks.ranks import Ranks


class TcpBackend(Backend):
    def __init__(self, settings: dict[str, Any], ranks: Ranks) -> None:
        self._settings, self._ranks = settings, ranks
        self._address: sockets.Address | None = None
        self._store: Any = None

    def start(self, wait_for: Callable[..., Any]) -> dict[str, Any]:
        if self._ranks.rank == 0:
            self._store = serve_store(self._ranks.find_address())
            host, port = self._store.host, self._store.port
        else:
            host, port = self._settings["address"]
        self._address = host, port
        self.name = f"The data plane's store at {host}:{port}"
        self._store = self._store or wait_for(self._connect, host, port)
        return {"address": self._address}

    def put(self, pieces: dict[str, bytes]) -> None:
        with self._explained():
            # Not multi_set, which the server parses anew whenever more of it arrives.
            for key, piece in pieces.items():
                self._store.set(key, piece)
            self._store.num_keys()  # A set has no reply, so this waits until it is stored.

    def get(self, keys: list[str]) -> list[bytes | None]:
        with self._explained():
            if self._store.check(keys):  # A get would wait for a key that is missing.
                return list(self._store.multi_get(keys))
            return [self._store.get(key) if self._store.check([key]) else None for key in keys]

    def remove(self, keys: list[str]) -> None:
        with self._explained():
            for key in keys:
                self._store.delete_key(key)

    def abort(self) -> None:
        if self._address:  # Torch may connect to 1.2.3.4 as ::ffff:1.2.3.4.
            host, port = self._address
            sockets.shut_down(lambda _, peer: peer[1] == port and peer[0].endswith(host))

    def close(self, log_folder: Path | None) -> None:
        self._store = None

    def _connect(self, host: str, port: int) -> Any:
        with self._explained():
            if store := connect_to_store(host, port, self._settings["timeout_s"]):
                return store
        raise InputError(f"{self.name} cannot be reached.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # All of torch's errors are.
            cause = str(error).partition("\n")[0]
            raise RunError(f"{self.name} has gone ({cause}).") from None
