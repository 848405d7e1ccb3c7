"""A Mooncake store over TCP, with a master that rank 0 starts or one that is running already.

Each rank's client runs in a child process, because it installs signal handlers, writes to the
terminal, and retries for minutes in calls that nothing can interrupt.
"""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep._data_plane.store import PIECE_BYTES, Backend
from samestep._errors import InputError, RunError
from samestep._processes import Child, ChildExited, describe_loss, read_tail
from samestep._ranks.sockets import LOOPBACK, address_towards

if TYPE_CHECKING:
    from samestep._ranks.ranks import Ranks

_BUFFER_PER_PIECE = 2 * PIECE_BYTES  # Mooncake's allocator rounds sizes up.
_FOREVER_S = 10**6  # Our own deadlines decide when something is lost.
_ENVIRONMENT = {
    "MC_FORCE_TCP": "1",
    "MC_MS_AUTO_DISC": "0",  # No search for RDMA devices.
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_STORE_CLIENT_SETUP_RETRIES": "3",
    "MC_RPC_TIMEOUT_MS": str(1000 * _FOREVER_S),
}


class MooncakeBackend(Backend):
    def __init__(self, settings: dict[str, Any], ranks: "Ranks | None") -> None:
        self._settings, self._ranks = settings, ranks
        self._is_first = ranks is None or ranks.rank == 0
        self._is_attached = settings["master_address"] is not None
        self._processes: dict[str, Child] = {}
        self.name = "Mooncake's client"
        self.batch = min(self.batch, settings["local_buffer_size"] // _BUFFER_PER_PIECE)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (close closes it)

    def start(self, wait_for: Callable[..., Any]) -> dict[str, Any]:
        self._spawn("client")
        wait_for(self._ask, "load")
        own = self._ranks.find_address() if self._ranks else LOOPBACK
        master = self._settings.get("master") or self._settings["master_address"]
        master = master or self._start_master(own, wait_for)
        self.name = f"Mooncake's master at {master}"
        host, port = wait_for(self._reach, master)
        if own == LOOPBACK and self._is_attached:  # Its other clients may use our segment.
            own = address_towards(host, port)
        # Only rank 0 holds values, so none is lost with another rank. Unused pages cost nothing.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        segment = min(self._settings["global_segment_size"], memory // 4) * self._is_first
        sizes = segment, self.batch * _BUFFER_PER_PIECE
        metadata = self._settings["metadata_server"]
        wait_for(self._ask, "connect", own, f"{host}:{port}", metadata, *sizes)
        return {"master": master}

    def put(self, pieces: dict[str, bytes]) -> None:
        self._ask("put", pieces)

    def get(self, keys: list[str]) -> list[bytes | None]:
        return list(self._ask("get", keys))

    def remove(self, keys: list[str]) -> None:
        self._ask("remove", keys)

    def find_fault(self) -> str | None:
        for role, process in self._processes.items():
            if (status := process.poll()) is not None:
                said = f" It last said: {read_tail(self._log, lines=1)}" if status > 0 else ""
                return f"Mooncake's {role} {describe_loss(status)}.{said}"
        return None

    def leave(self) -> None:
        if self._is_attached:
            self._ask("leave", self._settings["prefix"] if self._is_first else None)

    def abort(self) -> None:
        for process in self._processes.values():
            process.stop()

    def close(self, log_folder: Path | None) -> None:
        with self._log, suppress(OSError):  # A full disk must not hide another cause.
            if log_folder:
                self._log.seek(0)
                with (log_folder / "mooncake.log").open("ab") as kept:
                    shutil.copyfileobj(self._log, kept)

    def _spawn(self, role: str, *flags: str) -> None:
        entry, env = f"samestep._data_plane.mooncake_child:run_{role}", os.environ | _ENVIRONMENT
        is_client = role == "client"
        self._processes[role] = Child(entry, *flags, has_channel=is_client, env=env, log=self._log)

    def _start_master(self, host: str, wait_for: Callable[..., Any]) -> str:
        def await_listener() -> None:
            while self._processes["master"].poll() is None:
                with suppress(OSError), socket.create_connection((host, port)):
                    return
                time.sleep(0.02)

        # This socket reserves a free port. It does not listen, so the master can bind the port too.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((host, 0))
            port = reservation.getsockname()[1]
            self.name = "Mooncake's master"
            self._spawn(
                "master",
                *(f"--rpc_address={host}", f"--rpc_port={port}", "--rpc_thread_num=4"),
                *(f"--metrics_host={LOOPBACK}", "--metrics_port=0"),
                *("--enable_metric_reporting=false", f"--client_ttl={_FOREVER_S}"),
                f"--default_kv_lease_ttl={_FOREVER_S}s",  # A read fails if it outlasts its lease.
            )
            wait_for(await_listener)
        return f"{host}:{port}"

    def _reach(self, master: str) -> tuple[str, int]:
        """Checks the address first, as Mooncake would retry for minutes and give no cause."""
        host, _, port = master.rpartition(":")
        try:
            with socket.socket() as probe:
                probe.settimeout(5)
                probe.connect((host, int(port)))
                return probe.getpeername()[0], int(port)
        except OSError as error:
            remedy = " Start it, or mend data_plane.master_address." if self._is_attached else ""
            cause = error.strerror or error
            raise InputError(f"{self.name} cannot be reached ({cause}).{remedy}") from None

    def _ask(self, *request: Any) -> Any:
        try:
            reply = self._processes["client"].call(request)
        except ChildExited:
            raise RunError(self.find_fault()) from None
        if isinstance(reply, RunError):
            raise reply
        return reply
