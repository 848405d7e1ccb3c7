"""The W&B logger. The real client runs offline only; what needs a server has a stand-in."""

import json
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
from test_logging import open_run

from samestep._logs import wandb_run

wandb = pytest.importorskip("wandb")

SCRIPT = """
import os, sys, time
from pathlib import Path
from samestep._logs import RunFolder

logs, resumed, last = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
with RunFolder(
    logs, owner="me", resume=logs / "exp_001", step=resumed or None, recipe={}, tensorboard=False
) as folder:
    recipe = {"grpo": {"seed": 7}, "env": {"hf_token": "s3cret", "url": "http://me:s3cret@gym"}}
    folder.send_to_wandb({"name": 2025, "tags": "a", "project": "p", "id": None}, recipe, print)
    for step in range(resumed + 1, last + 1):
        folder.log_metrics(step, {"train/loss": step / 2})
    folder.log_metrics(last, {"validation/accuracy": 0.75})
    if sys.argv[4:]:
        while not (folder.path / "wandb/sent.json").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
"""


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def records(path, kind):
    """Reads the client's log: LevelDB blocks of protobuf records, after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        pending += data[at + 7 : end]
        if data[at + 6] in (1, 4):  # A whole record, or the last piece of one.
            record, pending = Record.FromString(pending), b""
            if record.HasField(kind):
                yield getattr(record, kind)
        at = end


def sent(folder):
    """Each attempt's run, and the rows of them all."""
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    rows = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in row.item}
        for path in paths
        for row in records(path, "history")
    ]
    return [next(records(path, "run")) for path in paths], rows


def test_a_resumed_run_continues_its_wandb_run_and_repeats_no_step(tmp_path, offline):
    for resumed, last in ((0, 4), (2, 6)):
        command = [sys.executable, "-c", SCRIPT, tmp_path, str(resumed), str(last)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert (done.stdout, done.stderr) == (f"W&B: offline, in {tmp_path}/exp_001/wandb\n", "")
    (first, second), rows = sent(tmp_path / "exp_001")
    assert first.run_id == second.run_id
    assert (first.display_name, first.project, list(first.tags)) == ("2025", "p", ["a"])
    assert [(row["_step"], row["train/loss"]) for row in rows] == [(i, i / 2) for i in range(1, 7)]
    assert rows[-1]["validation/accuracy"] == 0.75
    config = {item.key: json.loads(item.value_json) for item in first.config.update}
    assert config["grpo"] == {"seed": 7}
    assert config["env"] == {"hf_token": "(hidden)", "url": "http://(hidden)@gym"}


def test_the_steps_of_a_killed_offline_attempt_are_written_again(tmp_path, offline):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    assert subprocess.run([*command, "0", "4", "kill"], timeout=300).returncode == -9
    subprocess.run([*command, "2", "5"], check=True)
    (_,), rows = sent(tmp_path / "exp_001")
    assert [row["_step"] for row in rows] == [1, 2, 3, 4, 5]


def test_the_command_sends_what_metrics_jsonl_holds(work, offline, local):
    job = local(1, "logger.wandb_enabled=true", "logger.wandb.name=mine")
    assert job.wait() == 0, job.said
    (run,), rows = sent(work.folder / "logs/exp_001")
    assert run.display_name == "mine"
    assert len(rows) == 3
    for row, ours in zip(rows, work.log(), strict=True):
        assert row["_step"] == ours.pop("step")
        assert {name: row[name] for name in ours} == ours


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Has the real signatures, and stands for a client that is online and logged in."""
    monkeypatch.delenv("WANDB_MODE")
    run = mock.create_autospec(wandb.Run, instance=True)
    run.configure_mock(id="abc", step=0, offline=False, url="the address")
    for name in ("setup", "login", "init"):
        monkeypatch.setattr(wandb, name, mock.create_autospec(getattr(wandb, name)))
    wandb.setup.return_value.settings.mode = "online"
    wandb.init.return_value = run
    return run


def train(log_dir, steps=(1, 2, 3), resumed=None):
    """Gives the notices, having checked that the run lost nothing."""
    notices = []
    with open_run(log_dir, log_dir / "exp_001", resumed, tensorboard=False) as folder:
        folder.send_to_wandb({}, {}, notices.append)
        for step in steps:
            folder.log_metrics(step, {"train/loss": step})
    assert [row["step"] for row in folder.read_metrics()] == list(range(1, steps[-1] + 1))
    return notices


@pytest.mark.parametrize("server_wants", [2, 5])
def test_online_the_server_says_which_steps_it_lacks(tmp_path, client, server_wants):
    assert train(tmp_path, (1, 2, 3, 4)) == ["W&B: the address"]
    client.log.reset_mock()
    client.step = server_wants
    train(tmp_path, (4, 5, 6), resumed=3)
    assert wandb.init.call_args.kwargs["id"] == "abc"
    assert client.log.call_args_list == [
        mock.call({"train/loss": step}, step=step) for step in range(server_wants, 7)
    ]


def test_without_a_login_there_is_one_notice_and_no_prompt(tmp_path, client):
    wandb.login.return_value = False
    (notice,) = train(tmp_path)
    assert "wandb login" in notice
    assert wandb.login.call_args.kwargs["prompt"] is False
    wandb.init.assert_not_called()


def test_without_the_package_there_is_one_notice(tmp_path, client, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (notice,) = train(tmp_path)
    assert "pip install wandb" in notice


@pytest.mark.parametrize("call", ["init", "log", "finish"])
def test_a_client_that_fails_costs_one_notice(tmp_path, client, call):
    getattr(wandb if call == "init" else client, call).side_effect = OSError("no route.\nmore")
    assert train(tmp_path)[call != "init" :] == [
        "Not logging to W&B: no route. metrics.jsonl still gets every step."
    ]


def test_a_client_that_hangs_does_not_hold_the_run(tmp_path, client, monkeypatch):
    monkeypatch.setattr(wandb_run, "_FINISH_SECONDS", 0.01)
    released = threading.Event()
    wandb.login.side_effect = lambda **_: released.wait() and False
    try:
        assert "does not answer" in train(tmp_path)[0]
    finally:
        released.set()
        for thread in threading.enumerate():
            if thread.name == "wandb":  # It must not outlive the stand-in.
                thread.join()


def test_wandb_mode_disabled_never_starts_the_client(tmp_path):
    with mock.patch.object(wandb, "setup") as setup:
        assert train(tmp_path) == []
    setup.assert_not_called()
