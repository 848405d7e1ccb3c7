"""NCCL, which carries a run's CUDA tensors. CPU tensors stay on Gloo."""

import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d

from samestep._errors import InputError

_c10d: Any = _distributed_c10d
_PATIENCE_S = 10  # An abort that hangs must not keep the process from ending.


class NcclBackends:
    """The backends of some process groups. Each connects when it is first given a tensor."""

    def __init__(self) -> None:
        self._backends: list[Any] = []
        self._lock = threading.Lock()

    def add_to(
        self, group: Any, name: str, store: Any, members: list[int], timeout: timedelta, device: str
    ) -> None:
        if not hasattr(_c10d, "ProcessGroupNCCL"):
            raise InputError("Ranks on CUDA need a build of torch that has NCCL.")
        # NCCL would register a graph's buffers, which faults on torch's expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        options = _c10d.ProcessGroupNCCL.Options()
        options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, members
        arguments = [_c10d.PrefixStore("nccl", store), group.rank(), group.size(), options]
        # torch's second NCCL backend would guess a GPU from the rank, and connect at once.
        if _c10d.ProcessGroupNCCL is getattr(_c10d, "ProcessGroupNCCL2", None):
            if hasattr(options, "lazy_init"):
                options.lazy_init = True
            group.bound_device_id = torch.device(device)
            arguments.append(group.bound_device_id)
        backend = _c10d.ProcessGroupNCCL(*arguments)
        kind = _c10d.ProcessGroup.BackendType.NCCL
        group._register_backend(torch.device("cuda"), kind, backend)
        with self._lock:
            self._backends.append(backend)

    def abort(self) -> None:
        """Ends the kernels that wait for a lost rank, and so the host's wait for its GPU."""
        with self._lock:
            backends, self._backends = self._backends, []
        # All at once, since one's abort may wait for another's kernels.
        threads = [threading.Thread(target=_abort, args=[each], daemon=True) for each in backends]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _PATIENCE_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _abort(backend: Any) -> None:
    with suppress(RuntimeError):
        backend.abort()
