"""Hosts on one machine: network namespaces, alone or joined by veth, and to nothing else.

They have no names, and last only while a process holds them. That one ends with its input, so
even a test run that is killed leaves nothing behind.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Host:
    pid: int
    address: str

    def command(self, *words):
        return ["nsenter", f"--target={self.pid}", "--net", *map(str, words)]

    def run(self, *words):
        return subprocess.run(self.command(*words), check=True, capture_output=True, text=True)

    @contextmanager
    def entered(self):
        """Moves this thread here, and with it the threads and processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path(f"/proc/{self.pid}/ns/net").open() as here:
                enter_namespace(here)
            try:
                yield self
            finally:
                enter_namespace(home)


@contextmanager
def lone_host():
    """It has only loopback. Raises OSError where it cannot be made."""
    with ExitStack() as stack:
        with needing_root():
            host = Host(hold_namespace(stack), "127.0.0.1")
            host.run("ip", "link", "set", "lo", "up")
        yield host


@contextmanager
def two_hosts():
    """Each has the interface `link0`. Raises OSError where they cannot be made."""
    with ExitStack() as stack:
        with needing_root():
            hosts = [Host(hold_namespace(stack), f"10.77.0.{number}") for number in (1, 2)]
            peer = "peer", "name", "link0", "netns", hosts[1].pid
            hosts[0].run("ip", "link", "add", "name", "link0", "type", "veth", *peer)
        for host in hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "link0")
            for interface in ("lo", "link0"):
                host.run("ip", "link", "set", interface, "up")
        yield hosts


def enter_namespace(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(os.strerror(ctypes.get_errno()))


@contextmanager
def needing_root():
    try:
        yield
    except (OSError, subprocess.CalledProcessError) as error:
        raise OSError(f"namespaces need root, util-linux and iproute2: {error}") from error


def hold_namespace(stack, kind="--net"):
    command = ["unshare", kind, "sh", "-c", "echo made; exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if not holder.stdout.readline():
        raise OSError(holder.stderr.read().strip())
    return holder.pid
