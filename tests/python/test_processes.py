"""Starting, calling and stopping children. The functions at the top run in those children."""

import ast
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from processes import has_ended, wait_until

import samestep
from samestep._processes import Cancellation, Cancelled, Child, ChildExited, Fork, read_tail


def evaluate(parent, *arguments):
    while True:
        parent.send(eval(parent.recv()))


def serve_with_helper(pid_file):
    """A service that is slow to obey SIGTERM, and its own child, which never does."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = subprocess.Popen(["sleep", "600"])
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.05), os._exit(7)))
    Path(pid_file).write_text(f"{os.getpid()} {helper.pid}\n")
    time.sleep(600)


def start_family(folder):
    """Starts a guarded child, a fork, a child that may outlive it, and a fork of the user's."""
    entry = f"{__name__}:serve_with_helper"
    Child(entry, f"{folder}/child", grace_s=0.5, folder=f"{folder}/scratch")
    Fork(lambda _: serve_with_helper(f"{folder}/fork"))
    Child(entry, f"{folder}/unguarded", dies_with_parent=False)
    if not os.fork():  # It would inherit the pipe whose closing tells the guard of this death.
        serve_with_helper(f"{folder}/users")
    time.sleep(600)


def pids_in(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(word) for word in path.read_text().split()]


@pytest.fixture
def start():
    children = []

    def start(function, *arguments, **options):
        entry, has_channel = f"{__name__}:{function.__name__}", function is evaluate
        children.append(Child(entry, *arguments, has_channel=has_channel, **options))
        return children[-1]

    yield start
    for child in children:
        child.stop()


def test_a_child_gets_its_arguments_path_and_environment_and_exits_with_its_channel(
    start, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    with (tmp_path / "log").open("a+b") as log:
        child = start(evaluate, 1, {"a": None}, env=os.environ | {"GREETING": "hi"}, log=log)
        assert child.call("arguments, sys.path") == ((1, {"a": None}), sys.path)
        assert child.call("os.getpgrp()") == child.pid
        child.call("print('first', os.environ['GREETING'], sep='\\n')")
        assert child.poll() is None
        assert child.stop(wait_s=60) == 0
        assert read_tail(log, lines=1) == "hi"


def test_every_call_to_a_child_that_has_ended_gives_its_status(start):
    child = start(evaluate)
    for request in ("os.fork() and os._exit(3) or time.sleep(600)", "1"):
        with pytest.raises(ChildExited) as exited:
            child.call(request, timeout_s=60)
        assert exited.value.status == 3


def test_a_missed_deadline_kills_the_child_and_a_cancelled_call_does_not(start):
    child, cancellation = start(evaluate), Cancellation()
    threading.Timer(0.05, cancellation.cancel).start()
    with pytest.raises(Cancelled):
        child.call("time.sleep(600)", cancellation=cancellation)
    assert child.poll() is None
    with pytest.raises(TimeoutError):
        child.call("1", timeout_s=0.05)
    assert child.poll() == -signal.SIGKILL


@pytest.mark.parametrize(("grace_s", "status"), [(0, -signal.SIGKILL), (1, 7)])
def test_stopping_takes_the_whole_group_after_its_grace(start, tmp_path, grace_s, status):
    (scratch := tmp_path / "scratch").mkdir()
    child = start(serve_with_helper, str(tmp_path / "pids"), grace_s=grace_s, folder=str(scratch))
    pids = pids_in(tmp_path / "pids")
    assert child.stop() == status
    wait_until(lambda: all(map(has_ended, pids)))
    assert not scratch.exists()


def test_children_and_forks_die_with_a_killed_parent(start, tmp_path):
    (tmp_path / "scratch").mkdir()
    parent = start(start_family, str(tmp_path))
    pids = {name: pids_in(tmp_path / name) for name in ("child", "fork", "unguarded", "users")}
    try:
        os.kill(parent.pid, signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, pids["child"] + pids["fork"])))
        wait_until(lambda: not (tmp_path / "scratch").exists())
        assert not any(map(has_ended, pids["unguarded"] + pids["users"]))
    finally:
        os.killpg(pids["unguarded"][0], signal.SIGKILL)


def ways_to_start_a_process(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    banned = (
        *("subprocess", "multiprocessing", "pty.", "concurrent.futures.ProcessPool"),
        *("asyncio.create_subprocess", "os.fork", "os.system", "os.popen", "os.posix_spawn"),
        "os.spawn",
    )
    return {prefix for prefix in banned for name in names if name.startswith(prefix)}


def test_only_one_package_starts_processes():
    root = Path(samestep.__file__).parent
    found = {
        path.relative_to(root).as_posix(): ways
        for path in root.rglob("*.py")
        if path.parent.name != "_processes" and (ways := ways_to_start_a_process(path))
    }
    # Asking nvidia-smi for its list of GPUs is one short command, with nothing to supervise.
    assert found == {"_ranks/devices.py": {"subprocess"}}
