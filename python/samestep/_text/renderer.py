"""Runs chat templates in a process of their own, which has limits on its time and memory.

Jinja's sandbox has neither. Checks inside it would not be enough: one call of C code, such as
printing a list that holds itself doubled fifty times, can take for ever and cannot be interrupted.
"""

import atexit
import os
import pickle
import resource
import signal
import threading
from pathlib import Path
from typing import Any

from samestep._errors import InputError, RunError
from samestep._processes import Channel, Child, ChildExited

# The limits for each conversation. Published templates take at most 0.3 s, when first compiled.
_SECONDS = 3  # CPU time, so that a busy machine causes no refusal.
_BYTES = 1 << 28
_CHARS = 1 << 18
_GROWTH = 32  # Added to _BYTES and _CHARS for each byte of the template and the conversation.

_REMEDY = "Mend it, or give another as policy.tokenizer.chat_template."

Arguments = dict[str, Any]  # Those of transformers' render_jinja_template.


class Runaway(InputError):
    """A template passed a limit. It is not tried again with other messages."""


class Renderer:
    """The parent's side. One process serves every template and thread, a batch at a time."""

    _child: Child | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def start(self) -> None:
        """Starts the process ahead of its first use, as its imports take a second."""
        with self._lock:
            self._start()

    def render(self, batch: list[Arguments]) -> list[str | InputError]:
        """Returns each conversation's text, up to and including the first error."""
        if not batch:
            return []
        requests = [pickle.dumps(arguments) for arguments in batch]
        with self._lock:
            try:
                return _exchange(self._start(), requests)
            except BaseException:  # After Ctrl-C, the next batch would read this one's replies.
                self._stop()
                raise

    def _start(self) -> Child:
        if self._child is None or self._child.poll() is not None:
            self._stop()
            env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._child = Child(f"{__name__}:serve", has_channel=True, env=env)
        return self._child

    def _stop(self) -> None:
        if self._child:
            self._child.stop()

    def _forget(self) -> None:
        """A fork must not share its parent's process."""
        self._lock = threading.Lock()
        self._child = None


def _exchange(child: Child, requests: list[bytes]) -> list[str | InputError]:
    results: list[str | InputError] = []
    try:
        results.append(child.call(requests))
        while len(results) < len(requests) and not isinstance(results[-1], InputError):
            results.append(child.receive())
    except ChildExited as exited:
        if exited.status != -signal.SIGPROF:
            raise RunError(
                f"The process that runs chat templates ended with status {exited.status}."
            ) from None
        took = f"the chat template ran for more than {_SECONDS} s, and was stopped."
        results.append(Runaway(f"{took} {_REMEDY}"))
    return results


def serve(parent: Channel) -> None:
    """Runs in the child. At the time limit, SIGPROF kills it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while True:
        requests = parent.recv()
        _limit_memory(_BYTES + _GROWTH * max(map(len, requests)))
        for request in requests:
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            result = _render(render_jinja_template, request)
            signal.setitimer(signal.ITIMER_PROF, 0)
            parent.send(result)
            if isinstance(result, InputError):
                break
        _limit_memory(None)


def _render(render: Any, request: bytes) -> str | InputError:
    try:
        text: str = render(**pickle.loads(request))[0][0]
    except MemoryError:
        return Runaway(f"the chat template needs more than {_BYTES >> 20} MiB. {_REMEDY}")
    except RecursionError:
        return Runaway(f"the chat template calls itself, or nests, too deeply. {_REMEDY}")
    except Exception as error:  # A template is a program, and can fail in any way.
        return InputError(
            f"the chat template failed: {str(error)[:1000].rstrip('.')}. "
            "Change the messages or policy.tokenizer.chat_template."
        )
    if len(text) > _CHARS + _GROWTH * len(request):
        wrote = f"the chat template wrote {len(text):,} characters, far more than it was given."
        return Runaway(f"{wrote} {_REMEDY}")
    return text


def _limit_memory(more_bytes: int | None) -> None:
    limit = hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if more_bytes is not None:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + more_bytes
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


RENDERER = Renderer()
