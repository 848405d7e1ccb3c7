"""torch.distributed's store and process groups, without its global default group."""

import ctypes
import errno
import itertools
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch._C import _distributed_c10d

from samestep._errors import InputError
from samestep._ranks import sockets
from samestep._ranks.nccl import NcclBackends
from samestep._ranks.sockets import LOOPBACK
from samestep._ranks.world import World

_c10d: Any = _distributed_c10d
# Heartbeats decide when a rank is lost. A collective may wait out the longest rollout or save.
_FOREVER = timedelta(days=365)
_LOG_ONLY_ERRORS = 2
_UNUSED_TAG = 2**31 - 1
_names = (f"samestep-{number}" for number in itertools.count())


@contextmanager
def quiet_torch() -> Iterator[None]:
    """Stops torch printing a C++ stack trace for each broken connection. Setting
    TORCH_CPP_LOG_LEVEL would be too late, as torch reads it on import."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    before = level.value
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        level.value = _LOG_ONLY_ERRORS
    try:
        yield
    finally:
        level.value = before


def serve_store(address: str, port: int = 0) -> Any:
    """The store is given its socket, as it would otherwise listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=1024)
    port = listener.getsockname()[1]
    return _c10d.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@cache
def serve_lasting_store(host: str, port: int) -> Any:
    """The store lasts as long as the process, because launched ranks may call train() again and
    connect before rank 0 could have started a new one."""
    try:
        try:
            return serve_store(sockets.address_towards(host, port), port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        # The caller's own torch.distributed may have a store there, which torch can share.
        return _c10d.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Rank 0 cannot listen on port {port}. Set MASTER_PORT. ({cause})"
        ) from None


def store_host(world: World) -> str:
    """Where this rank finds the store. On rank 0's host, the host's name may mean loopback."""
    if world.on_host == world.size or world.store_is_launchers:
        return LOOPBACK if world.host == "localhost" else world.host
    with suppress(OSError):  # A name may resolve only once its host is up.
        if (world.rank == 0 or _chosen_interface()) and _is_loopback_here_alone(world):
            return find_address(world)  # Without an interface, this is rank 0's refusal.
    return world.host


def connect_to_store(host: str, port: int, timeout_s: float) -> Any:
    """None if the store is not up."""
    try:  # Torch would go on trying, and nothing could stop it.
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return None
    store = _c10d.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))
    store.set_timeout(_FOREVER)
    return store


class _Backends:
    """The Gloo and NCCL backends of some process groups, which are aborted together."""

    def __init__(self) -> None:
        self.gloo: list[Any] = []
        self.nccl = NcclBackends()

    def abort(self) -> None:
        """Makes every collective of these groups fail, including those that are waiting."""
        for backend in [*self.gloo]:
            _abort_gloo(backend)
        self.nccl.abort()


def _abort_gloo(backend: Any) -> None:
    """Gloo's own abort() does nothing, but it closes all of a group's connections when a receive
    times out. Each peer is tried, as a receive from one that has gone fails without timing out."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Network:
    """One run's connections to the store, and its process groups. The engine finds them by name."""

    def __init__(self, world: World, prefix: str, timeout_s: float) -> None:
        self.trainers = world.size  # The ranks from this number on only sample.
        self._world = world
        self._prefix = prefix
        self._timeout_s = timeout_s
        self._older_links = sockets.find_links()  # The caller may use torchrun's store too.
        self._store: Any = None
        self._gloo_device: Any = None
        self._groups: dict[str, object] = {}  # The registry does not keep them alive.
        self._among_trainers, self._with_samplers = _Backends(), _Backends()

    def connect(self) -> Any:
        """A new connection to the store, or None if that is not up."""
        store = connect_to_store(store_host(self._world), self._world.port, self._timeout_s)
        return store and _c10d.PrefixStore(self._prefix, store)

    def broadcast_job(self, job: Any) -> Any:
        """Waits for rank 0's job, and returns it."""
        if (store := self.connect()) is None:
            raise RuntimeError("the store has gone")
        if self._world.rank == 0:
            store.set("job", json.dumps(job))
        job = json.loads(store.get("job"))
        self._store = store
        self.trainers = self._world.size - job["config"]["parallel"]["sampler_ranks"]
        self._gloo_device = _open_gloo_device(self._world)
        return job

    def make_group(self, partition: list[list[int]], device: str) -> str:
        members = next(group for group in partition if self._world.rank in group)
        place = members.index(self._world.rank), len(members)
        store = _c10d.PrefixStore(f"group/{len(self._groups)}/{members[0]}", self._store)
        backends = self._among_trainers if max(members) < self.trainers else self._with_samplers
        options = _c10d.ProcessGroupGloo._Options()
        options._devices, options._timeout = [self._gloo_device], _FOREVER
        backend = _c10d.ProcessGroupGloo(store, *place, options)
        backends.gloo.append(backend)
        kind = _c10d.ProcessGroup.BackendType.GLOO
        group = _c10d.ProcessGroup(store, *place)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, backend)
        self._groups[name := next(_names)] = group
        if device.startswith("cuda") and len(members) > 1:
            # The = makes NCCL match the whole name, and not a prefix.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface()}")
            backends.nccl.add_to(group, name, store, members, _FOREVER, device)
        _c10d._register_process_group(name, group)
        return name

    def _interface(self) -> str:
        return sockets.interface_of(find_address(self._world))

    def abort_sampler_groups(self) -> None:
        """Leaves the groups that have only trainers intact, so that those can still save."""
        self._with_samplers.abort()

    def abort_groups(self) -> None:
        self._among_trainers.abort()
        self._with_samplers.abort()

    def close(self) -> None:
        port, older = self._world.port, self._older_links
        sockets.shut_down(lambda own, peer: peer[1] == port and (own, peer) not in older)
        while self._groups:
            _c10d._unregister_process_group(self._groups.popitem()[0])
        self._among_trainers.gloo.clear()
        self._with_samplers.gloo.clear()
        self._store = self._gloo_device = None


def find_address(world: World) -> str:
    """Where the other ranks reach this one. The host's name often resolves only to loopback."""
    if world.on_host == world.size:
        return LOOPBACK
    if _chosen_interface():
        before = sockets.find_listeners()
        device = _open_gloo_device(world)  # Its listener shows the interface's address.
        (address, _), *_ = sockets.find_listeners() - before
        del device
        return address
    if _is_loopback_here_alone(world):
        raise InputError(
            f"Here {world.host} is a loopback address, which other hosts cannot reach. "
            "Set GLOO_SOCKET_IFNAME to the interface that leads to them."
        )
    return sockets.address_towards(world.host, world.port)


def _is_loopback_here_alone(world: World) -> bool:
    address = sockets.address_towards(world.host, world.port)
    return address.startswith(("127.", "::1")) and not world.host.startswith("127.")


def _chosen_interface() -> str:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]


def _open_gloo_device(world: World) -> Any:
    # A lazy connection would make _abort_gloo wait for the peer that is lost.
    create = partial(_c10d.ProcessGroupGloo.create_device, lazy_init=False)
    if world.on_host == world.size or not (interface := _chosen_interface()):
        return create(hostname=find_address(world))
    try:
        return create(interface=interface)
    except RuntimeError:
        raise InputError(f"GLOO_SOCKET_IFNAME: {interface} has no address here.") from None
