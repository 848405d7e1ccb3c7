import gzip
import json
import math
import re
import subprocess

import pytest

from samestep._errors import InputError
from samestep._logs.gates import Verdict, check
from samestep._logs.series import load_metrics

METRICS = {
    "r": {"1": 1.0, "2": 2.0, "3": 4.0, "4": 8.0, "5": 100.0},
    "validation/accuracy": {"0": 0.25, "4": 0.75},
    "resumed": {"11": 1.0, "12": 3.0},
    "spike": {"1": 1.0, "2": math.inf},
}


def as_lines(metrics):
    steps = sorted({int(step) for series in metrics.values() for step in series})
    rows = (
        {"step": step} | {name: s[str(step)] for name, s in metrics.items() if str(step) in s}
        for step in steps
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def judge(tmp_path):
    def judge(expression, metrics=METRICS):
        (tmp_path / "metrics.jsonl").write_text(as_lines(metrics))
        (verdict,) = check(tmp_path, [expression])
        return verdict

    return judge


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ('min(data["r"])', 1),
        ("max(data['r'])", 100),
        ('min(data["validation/accuracy"])', 0.25),
        ('mean(data["validation/accuracy"])', 0.75),  # Step 0 is outside the default window.
        ('mean(data["validation/accuracy"], 0)', 0.5),
        ('mean(data["r"])', 23),
        ('mean(data["r"], 1, 3)', 1.5),
        ('mean(data["r"], -2)', 54),
        ('mean(data["r"], -3, -1)', 6),  # The last step is left out.
        ('mean(data["resumed"], -1)', 3),
        ('mean(data["r"], ignore_top_p=0.2)', 3.75),
        ('mean(data["r"], ignore_top_p=1)', 1),
        ('mean(data["spike"], ignore_top_p=0.5)', 1),
        ('median(data["r"])', 4),
        ('median(data["r"], range_start=2)', 6),
        ('ratio_above(data["r"], 4)', 0.6),
        ('len(data["r"])', 5),
        ('abs(1 - data["r"]["3"])', 3),
        ("-2 ** 2 + 7 // 2 * 3 - 7 % 4 / 2", 3.5),
    ],
)
def test_values(judge, expression, value):
    gate = f"{expression} == {value}"
    assert judge(gate) == Verdict(gate, True, f"{value} == {value}")


@pytest.mark.parametrize(
    ("expression", "passed", "detail"),
    [
        (' max(data["r"]) < 50 ', False, "100 < 50"),
        ('max(data["spike"]) < 50', False, "inf < 50"),
        ('0 < min(data["r"]) <= 1', True, "0 < 1 <= 1"),
        ('2 < min(data["r"]) < data["absent"]', False, "2 < 1"),
        ('"5" in data["r"] and "x" not in data', True, "'5' in <5 keys>; 'x' not in <4 keys>"),
        ('not len(data["r"]) > 9 or data["absent"]', True, "5 > 9"),
        ('data["r"]["2"] - 2', False, "0"),
    ],
)
def test_the_detail_shows_what_was_measured(judge, expression, passed, detail):
    assert judge(expression) == Verdict(expression, passed, detail)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ('max(data["validation/acuracy"]) > 0', "did you mean 'validation/accuracy'?"),
        ('not data["r"]["9"] < 0', "its steps run from 1 to 5"),
        ('data["r"][5] > 0', 'keys are strings, as in ["5"]'),
        ('data["r"]["1"]["1"] > 0', "has no keys"),
        ('data["r"] != 0', "pick a step"),
        ('mean(data["r"], 7, 9) != 0', "no step from 7 up to 9"),
        ('mean(data["r"], ignore_top_p=2) > 0', "from 0 to 1"),
        ("max(data) > 0", "needs a series"),
        ("min(3) > 0", "needs a series"),
        ("1 / 0 > 0", "division by zero"),
        ("9 ** 9 ** 9 ** 9 > 0", "range"),
        ('len("a" * 999999999999) > 0', "not a number"),
        ('data["spike"]["2"] * 0 != 1', "is NaN"),
    ],
)
def test_a_gate_that_cannot_be_measured_fails(judge, expression, cause):
    verdict = judge(expression)
    assert not verdict.passed
    assert cause in verdict.detail


@pytest.mark.parametrize("step", ["1", "2", "3"])
@pytest.mark.parametrize(
    "gate",
    [
        "min(S) < 9",
        "max(S) < 9",
        "not max(S) > 9",
        "mean(S) != 9",
        "mean(S, ignore_top_p=0.5) < 9",
        "median(S, 2) < 9",
        "ratio_above(S, 9) < 0.5",
        "S[STEP] != 9",
        "S[STEP]",
    ],
)
def test_nan_never_passes(judge, gate, step):
    expression = gate.replace("STEP", repr(step)).replace("S", "data['x']")
    series = {"1": 1.0, "2": 2.0, "3": 3.0}
    assert judge(expression, {"x": series}).passed
    verdict = judge(expression, {"x": series | {step: math.nan}})
    assert not verdict.passed
    assert "is NaN" in verdict.detail


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "max(data['r'] < 1",
        "x = 1",
        "loss < 1",
        "print(1)",
        "__import__('os').getcwd()",
        "data.__class__",
        "[x for x in data]",
        "(lambda: 1)()",
        "data['r'][1:]",
        "1 << 9",
        "1 is 1",
        "0 and open",
        "mean()",
        "mean(data['r'], start=1)",
        "mean(*data)",
        "mean(**data)",
        "1\0",
        pytest.param("1" + "+1" * 900, id="deep"),
        pytest.param("(" * 900 + ")" * 900, id="nested"),
        pytest.param("1" * 3000, id="long"),
    ],
)
def test_a_malformed_gate_is_bad_input(judge, expression):
    with pytest.raises(InputError, match="is malformed"):
        judge(expression)


def test_every_gate_is_judged_in_order(tmp_path):
    path = tmp_path / "nemo.json"
    path.write_text('{"empty": {}}')
    gates = ['data["x"]', 'ratio_above(data["empty"], 1) == 0', 'max(data["empty"]) < 1']
    assert [verdict.passed for verdict in check(path, gates)] == [False, True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("nemo.json", json.dumps(METRICS, indent=2)),
        ("metrics.jsonl", as_lines(METRICS)),
        ("renamed.txt", as_lines(METRICS).replace("\n", "\r\r\n")),
        ("joined.jsonl", as_lines(METRICS).replace("\n", "\n\ufeff")),
        ("array.json", f"[{','.join(as_lines(METRICS).splitlines())}]"),
    ],
    ids=["json", "lines", "renamed", "joined", "array"],
)
def test_both_formats_give_the_same_series(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_metrics(tmp_path / name) == METRICS


def test_metrics_may_be_gzipped_or_piped(tmp_path):
    (tmp_path / "metrics.jsonl.gz").write_bytes(gzip.compress(as_lines(METRICS).encode()))
    assert load_metrics(tmp_path / "metrics.jsonl.gz") == METRICS
    with subprocess.Popen(["echo", json.dumps(METRICS)], stdout=subprocess.PIPE) as echo:
        assert load_metrics(f"/dev/fd/{echo.stdout.fileno()}") == METRICS


def test_a_log_folder_stands_for_its_newest_run(tmp_path):
    for number in (2, 999, 1000):
        (tmp_path / f"exp_{number:03}").mkdir()
        (tmp_path / f"exp_{number:03}/metrics.jsonl").write_text(f'{{"step": 1, "run": {number}}}')
    assert load_metrics(tmp_path) == {"run": {"1": 1000}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.jsonl", b'{"step": 1}\n{"step": 2, "a', "m.jsonl:2: not valid JSON"),
        ("m.jsonl", b'{"step": 1}\n[]', "m.jsonl:2: must be a JSON object"),
        ("m.jsonl", b'{"a": 1}', "m.jsonl:1: the step must be a whole number"),
        ("m.jsonl", b'{"step": 1.5}', "m.jsonl:1: the step must be a whole number"),
        ("m.jsonl", b'{"step": 1, "a": "low"}', "m.jsonl:1: a: 'low' is not a number"),
        ("m.json", b'{"a": [1]}', "m.json: a: must map steps to values"),
        ("m.json", b'{"a": {"last": 1}}', "m.json: a: the step must be a whole number"),
        ("m.json", b"{\n\n,}", "m.json:3: not valid JSON"),
        ("m.json", b"\x80\x81\x82\x83", "m.json, line 1: not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_at_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        load_metrics(tmp_path / name)


def test_a_folder_without_metrics_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"metrics\.jsonl cannot be read"):
        load_metrics(tmp_path)
