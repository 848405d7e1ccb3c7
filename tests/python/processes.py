"""Commands that a test starts, and what Linux shows of them and their descendants."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

PATIENCE_S = 240  # Only a hang takes so long.


class Job:
    """Its descendants are known, even as orphans, by a variable that they inherit."""

    def __init__(self, command, folder, **variables):
        name = uuid.uuid4().hex
        self._mark = f"TEST_JOB={name}".encode()
        self._output = folder / f"{name}.txt"
        env = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        env |= {key: str(value) for key, value in variables.items()} | {"TEST_JOB": name}
        self._output.touch()
        self.process = self._start(list(map(str, command)), folder, env)
        self.pid = self.process.pid

    def _start(self, command, folder, env):
        with self._output.open("a") as output:
            return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    @property
    def said(self):
        return self._output.read_text()

    @property
    def errors(self):
        parts = self.said.split("samestep: error: ")[1:]
        return [part.partition("\n")[0] for part in parts]

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            is_gone = self.process.poll() is not None and not self.pids()
            if found := condition():
                return found
            assert not is_gone and time.monotonic() < deadline, self.said
            time.sleep(0.05)

    def until_said(self, text):
        self.until(lambda: text in self.said)

    def pids(self):
        """Of those that still run."""
        everyone = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        return [pid for pid in everyone if self._mark in read(pid, "environ").split(b"\0")]

    def rank(self, rank):
        """The pid of one that rank 0 or torchrun started, or None."""
        for pid in self.pids():
            is_launched = f"\0RANK={rank}\0".encode() in read(pid, "environ")
            words = read(pid, "cmdline")
            if f'"rank": {rank},'.encode() in words or (is_launched and b"\0train\0" in words):
                return pid
        return None

    def kill(self):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def has_ended(pid):
    """A zombie has: it only waits for its parent."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def listening_addresses(pid):
    """In the kernel's notation, where 127.0.0.1 is 0100007F."""
    own = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            own.add(str(path.readlink()))
    rows = map(str.split, (read(pid, "net/tcp") + read(pid, "net/tcp6")).decode().splitlines())
    listening = (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own)
    return {row[1].partition(":")[0] for row in listening}
