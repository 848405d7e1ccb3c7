"""Runs a Python script in a fork of a process that has already imported torch and transformers.

That saves a job five seconds. It is still a process of its own, with a real exit status, and the
ranks and workers that it starts are new interpreters.
"""

import ctypes
import multiprocessing
import os
import runpy
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from hosts import enter_namespace
from processes import Job

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",  # Each fork imports the script that started the tests.
        "samestep._run.train",
        "samestep._run.follower",
        "torch.distributed.run",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.configuration_llama",  # AutoTokenizer reads the model's config.
    ]
)


class ForkedJob(Job):
    """`command` is a script and its arguments. It runs in the network and mount namespaces of the
    process `inside`, or else in those of the calling thread."""

    def __init__(self, command, folder, inside=None, **variables):
        self._namespaces = f"/proc/{inside or threading.get_native_id()}/ns"
        super().__init__(command, folder, **variables)

    def _start(self, command, folder, env):
        return _Process(command, folder, env, self._output, self._namespaces)

    def pids(self):
        """A fork's own environment does not show in /proc."""
        return [self.pid] * (self.process.poll() is None) + super().pids()


class _Process(_CONTEXT.Process):
    """Has the methods of Popen that the tests use."""

    def __init__(self, *job):
        super().__init__(target=_run, args=job)
        self.start()

    def poll(self):
        return self.exitcode

    returncode = property(poll)
    wait = _CONTEXT.Process.join

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(command, folder, env, output, namespaces):
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    for kind in ("net", "mnt"):
        if not Path(namespaces, kind).samefile(f"/proc/self/ns/{kind}"):
            with Path(namespaces, kind).open() as namespace:
                enter_namespace(namespace)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # The job may have its own TMPDIR.
    sys.argv = command
    # multiprocessing would skip the interpreter's shutdown, where a thread that is still inside
    # torch aborts the process. The tests look out for that.
    ctypes.pythonapi.Py_Exit(_exit_status_of(command[0]))


def _exit_status_of(script):
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        return leaving.code or 0
    except Exception:
        traceback.print_exc()
        return 1
    return 0
