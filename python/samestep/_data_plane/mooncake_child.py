"""What runs in the processes of Mooncake's master and of a rank's client."""

import os
import signal
import sys
from contextlib import suppress

from samestep._errors import RunError
from samestep._processes import Channel
from samestep._ranks import sockets

_NO_SPACE, _NOT_FOUND, _RPC_FAILED, _RPC_TIMED_OUT = -200, -704, -900, -901
# A job scheduler sends these to every process, but rank 0 needs the store until it has saved.
_BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def run_master(*flags: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
    from mooncake.cli import main as exec_master

    sys.argv[1:] = flags
    exec_master()


def run_client(rank: Channel) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
    client = Client()
    with suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = rank.recv()
            try:
                rank.send(getattr(client, method)(*arguments))
            except RunError as error:
                rank.send(error)
    os._exit(0)  # A normal exit would wait for the master, which may have gone.


class Client:
    def load(self) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore, ReplicateConfig
        except ModuleNotFoundError:
            raise RunError(
                "data_plane.backend is mooncake_cpu, but Mooncake is not installed. On Linux, run "
                "`pip install 'samestep[mooncake]'`. Or set data_plane.backend=simple."
            ) from None
        except ImportError as error:
            raise RunError(
                f"Mooncake cannot be loaded ({error}). It needs system libraries: on Debian, run "
                "`apt install libibverbs1 libnuma1 libcurl4`. Or set data_plane.backend=simple."
            ) from None
        self._store, self._placement = MooncakeDistributedStore(), ReplicateConfig()

    def connect(
        self, own: str, master: str, metadata: str | None, segment: int, buffer: int
    ) -> None:
        self._master, self._segment, self._has_master = master, segment, True
        os.environ["MC_TCP_BIND_ADDRESS"] = own  # It announces this, but listens on every address.
        if self._store.setup(own, metadata or "P2PHANDSHAKE", segment, buffer, "tcp", "", master):
            other = f", or its metadata server at {metadata}," if metadata else ""
            raise RunError(f"Mooncake's master at {master}{other} did not accept this client.")
        try:
            sockets.confine_listeners(sockets.interface_of(own))
        except OSError as error:
            raise RunError(
                f"Mooncake's client cannot be held to the interface of {own} ({error.strerror}), "
                "which needs Linux 5.7. Set data_plane.backend=simple."
            ) from None
        self._placement.with_hard_pin = True  # Mooncake is a cache, and evicts anything else.
        self._placement.preferred_segment = self._store.get_hostname()  # Others may be unmounted.

    def put(self, pieces: dict[str, bytes]) -> None:
        self._check(self._store.put_batch([*pieces], [*pieces.values()], self._placement))

    def get(self, keys: list[str]) -> list[bytes | None]:
        pieces = [piece or None for piece in self._store.get_batch(keys)]
        # Every failure gives an empty value, as a missing key does.
        absent = [key for key, piece in zip(keys, pieces, strict=True) if piece is None]
        for status in self._store.batch_is_exist(absent) if absent else ():
            self._check(status)
            if status:
                raise RunError("Mooncake has a value, but could not fetch it from rank 0's client.")
        return pieces

    def remove(self, keys: list[str]) -> None:
        for status in self._store.batch_remove(keys, force=True):  # A read leaves a lease.
            self._check(0 if status == _NOT_FOUND else status)

    def leave(self, prefix: str | None) -> None:
        if not self._has_master:
            return
        if prefix:
            self._store.remove_by_regex(f"^{prefix}", force=True)
        self._store.close()

    def _check(self, status: int) -> None:
        if status == _NO_SPACE:
            raise RunError(
                f"Mooncake's store is full at {self._segment / 2**20:.0f} MiB, the lesser of "
                "data_plane.global_segment_size and a quarter of rank 0's memory. Raise that, or "
                "lower grpo.num_prompts_per_step or the lag."
            )
        if status in (_RPC_FAILED, _RPC_TIMED_OUT):
            self._has_master = False
            raise RunError(f"Mooncake's master at {self._master} has gone.")
        if status < 0:
            raise RunError(f"Mooncake failed with its error code {status}.")
