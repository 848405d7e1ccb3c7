"""`make gates`: what it runs again, and what it reports."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest
from gates import results
from gates.__main__ import main
from gates.rows import ROOT
from processes import Job
from workspace import series

ROW = "long_horizon"
ONE_RANK = "cluster.gpus_per_node=1"


@pytest.fixture
def gates(tmp_path, capsys):
    """Gives the exit status, each row's cells, the text below them, and the rows that ran."""

    def run(*words):
        status = main(["--size", "tiny", "--folder", str(tmp_path), *words])
        out, err = capsys.readouterr()
        table, below = out.split("\n\n")
        header, _, *lines = ([*map(str.strip, line.split("|"))] for line in table.splitlines())
        rows = {line[1]: dict(zip(header, line, strict=True)) for line in lines}
        ran = [line.split(":")[0] for line in err.splitlines() if ": running" in line]
        return status, rows, below, ran

    return run


def test_a_result_stands_until_the_recipe_changes(gates):
    status, rows, below, ran = gates(ROW, ONE_RANK)
    assert (status, ran) == (0, [ROW]) and below.startswith("1 of 1 rows passed")
    cells = [rows[ROW][name] for name in ("Model", "Steps", "Max gap", "Verdict")]
    assert cells == ["generated llama", "3", "0", "pass"]
    assert gates(ROW, ONE_RANK) == (0, rows, below, [])

    impossible = """gates.hard='len(data["train/loss"]) > 3'"""
    for wanted in ([ROW], []):
        status, rows, below, ran = gates(ROW, ONE_RANK, impossible)
        assert (status, rows[ROW]["Verdict"], ran) == (1, "FAIL", wanted)
        assert below.endswith(f"- {ROW}: hard: 3 > 3\n")


def test_another_engine_makes_results_stale(tmp_path, monkeypatch):
    engine = tmp_path / "engine.so"
    monkeypatch.setattr(results, "find_spec", lambda _: SimpleNamespace(origin=str(engine)))
    monkeypatch.setattr(results, "_digest_sources", results._digest_sources.__wrapped__)
    fingerprints = []
    for code in (b"one", b"one", b"two"):
        engine.write_bytes(code)
        fingerprints.append(results.fingerprint({}))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


# A step has four groups. The next step waits to be interrupted, unless the file `go` is there.
STALLING = """
import itertools, pathlib, time

calls, here = itertools.count(), pathlib.Path(__file__).parent

def score(completion_ids, **_):
    if next(calls) >= 4 and not (here / "go").exists():
        (here / "stalled").touch()
        time.sleep(1000)
    return [sum(ids) for ids in completion_ids]
"""


def test_an_interrupted_row_resumes(gates, tmp_path):
    (tmp_path / "stalling.py").write_text(STALLING)
    words = ROW, ONE_RANK, f"env.python={{reward: '{tmp_path}/stalling.py:score', timeout_s: 1000}}"
    command = sys.executable, "-m", "gates", "--size=tiny", f"--folder={tmp_path}", *words
    job = Job(command, tmp_path, PYTHONPATH=ROOT / "tools")
    try:
        job.until((tmp_path / "stalled").exists)
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGINT
        job.until(lambda: not job.pids())
    finally:
        job.kill()

    (tmp_path / "go").touch()
    status, _, _, ran = gates(*words)
    folder = tmp_path / "tiny" / ROW
    said = (folder / "output.txt").read_text()
    assert (status, ran) == (0, [ROW]) and "step 1/3" not in said and "step 2/3" in said
    rows = map(json.loads, (folder / "logs/exp_001/metrics.jsonl").read_text().splitlines())
    assert series(rows, "step") == [1, 2, 3]


def test_a_row_that_cannot_run_says_why_is_no_pass_and_is_tried_again(gates, monkeypatch):
    monkeypatch.setenv("PATH", "")
    names = ["colocated_gym", ROW, "long_horizon_mooncake"]
    for _ in range(2):
        status, rows, below, ran = gates(*names, "env.python.reward=absent.py:score", ONE_RANK)
        assert (status, ran) == (1, names)
        assert [row["Verdict"] for row in rows.values()] == ["ERROR"] * 3
        summary, *reasons = below.splitlines()
        assert summary.startswith("0 of 3")
        assert ["absent.py" in reason for reason in reasons] == [False, True, False], below
        assert ["network namespace" in reason for reason in reasons] == [True, False, True]


def test_an_unknown_row_is_bad_input(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["nightlie"])
    assert "nightlie is no lane or row" in capsys.readouterr().err
