"""What `samestep report` reads, and the data that it puts in the page."""

import json
import math
import re
import struct
import zlib
from base64 import b64decode
from itertools import pairwise

import pytest
from reports import group, report, rewards, sample, write_run

from samestep._commands.main import main
from samestep._errors import InputError


def blocks(page):
    return re.findall(rb'<script type="application/json">(.*?)</script>', page.read_bytes())


def data(page):
    """The runs, and each one's groups. Browsers' JSON has no NaN."""
    runs, *groups = (json.loads(block, parse_constant=pytest.fail) for block in blocks(page))
    return runs, groups


def curve(run, name):
    def unpack(text, code):
        return [x for (x,) in struct.iter_unpack(code, zlib.decompress(b64decode(text)))]

    axis, values = next(rest for found, *rest in run["metrics"] if found == name)
    return dict(zip(unpack(run["axes"][axis], "<d"), unpack(values, "<f"), strict=True))


@pytest.fixture
def page(tmp_path):
    return tmp_path / "out/page.html"


def test_the_command_reports_a_real_run(work, monkeypatch):
    run = work.train("+gates={exact: 'max(data[\"train/max_logprob_gap\"]) == 0'}")
    monkeypatch.chdir(work.folder)
    assert main(["report", "logs"]) == 0
    (shown,), (groups,) = data(work.folder / "report.html")
    for name in set(run.metrics[0]) - {"step"}:
        logged = {row["step"]: row[name] for row in run.metrics}
        assert curve(shown, name) == pytest.approx(logged, rel=1e-7)
    assert [(gate["name"], gate["passed"]) for gate in shown["gates"]] == [("exact", True)]
    for ours, logged in zip(groups, work.log("rollouts.jsonl"), strict=True):
        assert (ours["step"], ours["prompt"]) == (logged["step"], logged["prompt"])
        assert [each["parts"][1] for each in ours["samples"]] == [
            each["text"] for each in logged["samples"]
        ]
    assert main(["report", "nowhere"]) == 2


def test_a_log_folder_stands_for_its_runs_that_have_steps(tmp_path, page, capsys):
    for number in (1000, 2):
        write_run(tmp_path / f"logs/exp_{number:03d}")
    write_run(tmp_path / "logs/exp_003", rows=[])
    runs, _ = data(report(page, tmp_path / "logs", tmp_path / "logs/exp_002/metrics.jsonl"))
    assert [run["name"] for run in runs] == ["exp_002", "exp_1000"]
    assert "exp_003: no step is logged yet" in capsys.readouterr().err


def test_runs_are_named_by_what_tells_their_paths_apart(tmp_path, page):
    folders = [write_run(tmp_path / name / "logs/exp_001") for name in ("slow", "new/fast")]
    assert [run["name"] for run in data(report(page, *folders))[0]] == ["slow", "new/fast"]
    assert str(tmp_path) not in page.read_text()


@pytest.mark.parametrize("torn", [b'{"step": 3, "train/rew', b'{"step": 3, "\xe2\x82', b"\0" * 9])
def test_an_unfinished_last_line_is_left_out(tmp_path, page, torn):
    folder = write_run(tmp_path / "run", groups=[group(1)])
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with (folder / name).open("ab") as file:
            file.write(torn)
    (run,), (groups,) = data(report(page, folder))
    assert curve(run, "train/reward") == {1: 0, 2: 1}
    assert len(groups) == run["loggedGroups"] == 1
    assert "unfinished" in run["notes"][0]


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")]
)
def test_metrics_that_were_saved_again_read_the_same(tmp_path, page, encoding, ending):
    path = write_run(tmp_path / "run") / "metrics.jsonl"
    path.write_bytes(ending.join(reversed(path.read_text().splitlines())).encode(encoding))
    (run,), _ = data(report(page, path))
    assert (curve(run, "train/reward"), run["notes"]) == ({1: 0, 2: 1}, [])


def test_metrics_alone_are_enough(tmp_path, page):
    folder = write_run(tmp_path / "run", rewards(math.inf, None))
    for name in ("recipe.yaml", "rollouts.jsonl"):
        (folder / name).unlink()
    (run,), (groups,) = data(report(page, folder))
    assert str(curve(run, "train/reward")) == "{1.0: inf, 2.0: nan}"
    assert groups == [] and "recipe.yaml" in run["notes"][0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "", "no step is logged yet"),
        ("metrics.jsonl", '{"step": 1}\n{"step\n{"step": 2}\n', "metrics.jsonl:2: not valid JSON"),
        ("metrics.jsonl", '{"step": 1.5}\n', "metrics.jsonl:1: must be an object with a whole"),
        ("metrics.jsonl", '{"step": 1, "a": []}\n', "metrics.jsonl:1: a is not a number"),
        ("rollouts.jsonl", '\n{"step": 1, "samples": [1]}\n', "rollouts.jsonl:2: not a group"),
        ("rollouts.jsonl", '{"step": 1, oops\n', "rollouts.jsonl:1: not valid JSON"),
        ("rollouts.jsonl", '{"step": 1}\r{"step": 2}', "rollouts.jsonl:1: not valid JSON"),
        ("recipe.yaml", "a: [", "recipe.yaml: not a recipe"),
        ("recipe.yaml", "gates: {a: open(1)}", "recipe.yaml: .* is malformed"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, page, name, text, message):
    (write_run(tmp_path / "run") / name).write_text(text)
    with pytest.raises(InputError, match=message):
        report(page, tmp_path / "run")
    assert not page.exists()


def test_a_folder_without_runs_is_refused(tmp_path, page):
    with pytest.raises(InputError, match=r"has no metrics\.jsonl and no exp_NNN"):
        report(page, tmp_path)


def test_only_a_report_is_overwritten(tmp_path, page):
    folder = write_run(tmp_path / "run")
    report(report(page, folder), folder)
    before = (folder / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="is not a report"):
        report(folder / "metrics.jsonl", folder)
    assert (folder / "metrics.jsonl").read_bytes() == before
    with pytest.raises(InputError, match="Is a directory"):
        report(folder, folder)


def test_secrets_in_the_recipe_stay_off_the_page(tmp_path, page):
    recipe = {"env": {"hf_token": "s3cret", "more": [{"api_key": "s3cret"}], "eos_token": "<end>"}}
    (run,), _ = data(report(page, write_run(tmp_path / "run", recipe=recipe)))
    assert "s3cret" not in page.read_text()
    assert dict(run["recipe"])["env.eos_token"] == "<end>"


def test_rollouts_keep_to_20_mb_and_span_the_run(tmp_path, page):
    long = [sample("<" * 1000 + "x" * 194_000)]  # The page spends six bytes on each "<".
    large = [group(step, samples=long) for step in range(1, 201)]
    large[99:99] = [group(100, samples=[sample("x" * 21_000_000)])]
    folders = write_run(tmp_path / "a", groups=large), write_run(tmp_path / "b", groups=[group(1)])
    runs, groups = data(report(page, *folders))
    assert 19_700_000 < sum(map(len, blocks(page)[1:])) <= 20_000_000
    steps = [each["step"] for each in groups[0]]
    assert (steps[0], steps[-1]) == (1, 200)
    assert max(b - a for a, b in pairwise(steps)) <= 4
    assert (runs[0]["loggedGroups"], runs[0]["loggedSteps"], len(groups[1])) == (201, 200, 1)


def test_every_step_has_a_group_before_any_has_two(tmp_path, page, monkeypatch):
    monkeypatch.setattr("samestep._logs.report.render.ROLLOUT_BYTES", 2500)
    logged = [group(step, row=row) for step in range(1, 11) for row in range(8)]
    _, (groups,) = data(report(page, write_run(tmp_path / "run", groups=logged)))
    assert 10 < len(groups) < 20
    assert [each["step"] for each in groups if each["row"] == "0"] == list(range(1, 11))
