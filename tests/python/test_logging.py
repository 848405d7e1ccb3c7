import datetime
import io
import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from omegaconf import OmegaConf
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from samestep._errors import InputError, RunError
from samestep._logs import Progress, RunFolder

RECIPE = {"policy": {"model_name": "1e5", "lr": 5e-6}, "grpo": {"seed": 1, "note": "naïve"}}


def open_run(log_dir, resume=None, step=None, tensorboard=True):
    return RunFolder(
        log_dir, owner="me", resume=resume, step=step, recipe=RECIPE, tensorboard=tensorboard
    )


def log_steps(run, steps, offset=0):
    for step in steps:
        run.log_rollouts(step, [{"row": 0}, {"row": 1}])
        run.log_metrics(step, {"train/loss": step + offset})


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def losses_in_events(folder):
    """As a reader that ignores restart marks sees them."""
    events = event_accumulator.EventAccumulator(
        str(folder / "tensorboard"), purge_orphaned_data=False
    )
    return [(event.step, event.value) for event in events.Reload().Scalars("train/loss")]


def test_a_new_run_writes_its_recipe_metrics_and_events(tmp_path):
    with open_run(tmp_path / "logs") as run:
        run.log_metrics(0, {"validation/accuracy": 0.25})
        run.log_metrics(1, {"train/loss": 0.5})
        assert (run.path / "metrics.jsonl").read_text() == (
            '{"step": 0, "validation/accuracy": 0.25}\n{"step": 1, "train/loss": 0.5}\n'
        )
        assert losses_in_events(run.path) == [(1, 0.5)]
    assert run.path == tmp_path / "logs" / "exp_001"
    assert OmegaConf.to_container(OmegaConf.load(run.path / "recipe.yaml")) == RECIPE


def test_tensorboard_is_optional(tmp_path):
    with open_run(tmp_path, tensorboard=False) as run:
        assert run.read_metrics() == []
    assert {p.name for p in run.path.iterdir()} == {
        ".owner",
        "recipe.yaml",
        "metrics.jsonl",
        "rollouts.jsonl",
    }


def test_racing_runs_get_the_next_numbers(tmp_path):
    (tmp_path / "exp_007").mkdir()
    (tmp_path / "exp_notes").mkdir()
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: open_run(tmp_path, tensorboard=False), range(16)))
    assert sorted(run.path.name for run in runs) == [f"exp_{n:03d}" for n in range(8, 24)]


@pytest.mark.parametrize("torn_bytes", [0, 1, 7])
def test_a_resumed_run_repeats_no_step(tmp_path, torn_bytes):
    with open_run(tmp_path) as first:
        log_steps(first, range(5))
    for path in [*first.path.glob("*.jsonl"), *first.path.glob("tensorboard/*")]:
        path.write_bytes(path.read_bytes()[: -torn_bytes or None])

    with open_run(tmp_path, resume=first.path, step=2) as second:
        log_steps(second, [3, 4], offset=10)

    expected = [(0, 0), (1, 1), (2, 2), (3, 13), (4, 14)]
    assert second.path == first.path
    assert [(row["step"], row["train/loss"]) for row in second.read_metrics()] == expected
    assert losses_in_events(second.path) == expected
    assert [row["step"] for row in rows(second.path / "rollouts.jsonl")] == sorted([*range(5)] * 2)


def test_a_torn_line_of_a_kept_step_does_not_spoil_the_next(tmp_path):
    with open_run(tmp_path) as run:
        log_steps(run, [1])
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "train/loss": 2}')
    with open_run(tmp_path, resume=run.path, step=2) as run:
        log_steps(run, [3])
    assert [row["step"] for row in rows(run.path / "metrics.jsonl")] == [1, 3]


def test_a_saved_step_that_the_log_lacks_comes_from_its_checkpoint(tmp_path):
    saved = {"metrics": {"train/loss": 7, "train/grad_norm": None}}
    (tmp_path / "training_info.json").write_text(json.dumps(saved))
    with open_run(tmp_path) as first:
        log_steps(first, [1])
        first.restore_step(1, tmp_path)
    with open_run(tmp_path, first.path, 2) as run:
        run.restore_step(2, tmp_path)
    assert run.read_metrics() == [{"step": 1, "train/loss": 1}, {"step": 2, "train/loss": 7}]


def test_a_running_tensorboard_forgets_the_abandoned_steps(tmp_path):
    with open_run(tmp_path) as run:
        log_steps(run, range(1, 5))
    watcher = plugin_event_accumulator.EventAccumulator(str(run.path / "tensorboard")).Reload()
    with open_run(tmp_path, resume=run.path, step=2) as run:
        log_steps(run, [3])
    assert [event.step for event in watcher.Reload().Tensors("train/loss")] == [1, 2, 3]


def test_resuming_a_deleted_folder_makes_a_new_one(tmp_path):
    with open_run(tmp_path, resume=tmp_path / "exp_005", step=3) as run:
        log_steps(run, [4])
    assert run.path.name == "exp_001"
    assert run.read_metrics() == [{"step": 4, "train/loss": 4}]


def test_awkward_values_stay_on_one_line(tmp_path):
    text = "a\nb\u2028c\x85d \ud83d 猫"
    with open_run(tmp_path) as run:
        run.log_rollouts(1, [{"text": text, "day": datetime.date(2020, 1, 2), "step": "column"}])
        run.log_metrics(1, {"train/loss": math.nan, "train/max_logprob_gap": math.inf})
    assert rows(run.path / "rollouts.jsonl") == [{"step": 1, "text": text, "day": "2020-01-02"}]
    [metrics] = run.read_metrics()
    assert math.isnan(metrics["train/loss"])
    assert metrics["train/max_logprob_gap"] == math.inf


def test_an_unwritable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"file/logs: Not a directory.*logger\.log_dir"):
        open_run(tmp_path / "file" / "logs")


def test_a_failed_write_names_the_file(tmp_path):
    with open_run(tmp_path) as run:
        (run.path / "metrics.jsonl").unlink()
        (run.path / "metrics.jsonl").mkdir()
        with pytest.raises(RunError, match=r"metrics\.jsonl: Is a directory"):
            run.log_metrics(1, {"train/loss": 1.0})


def test_logging_does_not_import_torch():
    code = "import sys, samestep._logs; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


METRICS = {
    "train/loss": -0.01234,
    "train/reward": 0.5,
    "train/max_logprob_gap": 0.0,
    "train/mean_gen_tokens_per_sample": 12.0,
    "timing/train/total_step_time": 7.0,
    "train/lr": 1e-6,
}
STEP_LINE = "step 1/20  reward 0.500  loss -0.0123  gap 0  length 12.0  time 7.0s"
NOT_MARKUP = "[/oops] [bold]kept[/bold] :smile:"


def test_progress_without_a_terminal_is_plain_lines(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    stream = io.StringIO()
    with Progress(stream) as progress:
        progress.begin(0, 20)
        progress.step(0, {"validation/accuracy": 0.25})
        progress.phase("generating", 3, 32)
        progress.step(1, METRICS)
        progress.notice(NOT_MARKUP)
    assert stream.getvalue() == f"step 0/20  validation reward 0.250\n{STEP_LINE}\n{NOT_MARKUP}\n"


def test_a_long_phase_breaks_the_silence(monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    stream = io.StringIO()
    with Progress(stream) as progress:
        progress.begin(0, 20)
        for now in range(0, 80, 10):
            progress.phase("generating", now, 80)
    assert stream.getvalue() == "generating 30/80\ngenerating 60/80\n"


def test_progress_on_a_terminal_draws_bars(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
    stream = io.StringIO()
    stream.isatty = lambda: True
    with Progress(stream) as progress:
        progress.begin(0, 20)
        progress.step(1, METRICS)
        progress.notice(NOT_MARKUP)
        progress.phase("[/scoring]", 3, 32)
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", stream.getvalue())
    for text in (STEP_LINE, NOT_MARKUP, "[/scoring]", "3/32", "0:02:13 left"):
        assert text in shown
    assert "\x1b[?25h" in stream.getvalue()  # The cursor is back.


def test_a_closed_pipe_does_not_stop_the_run():
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with Progress(ClosedPipe()) as progress:
        progress.begin(0, 20)
        progress.step(1, METRICS)
