"""A line for each step, with live bars below them on a terminal, or above them in a notebook."""

import sys
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Self, TextIO

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from samestep._core.terminal import printable
from samestep._logs.notebook import LiveOutput, is_notebook

_STEP_TIME = "timing/train/total_step_time"
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/kl_penalty": "kl {:.2g}",
    "train/grad_norm": "grad norm {:.3g}",
    "train/max_logprob_gap": "gap {:.2g}",
    "train/mean_gen_tokens_per_sample": "length {:.1f}",
    "train/tool_calls": "tool calls {:.2f}",
    "train/tool_errors": "tool errors {:.2f}",
    _STEP_TIME: "time {:.1f}s",
    "validation/accuracy": "validation reward {:.3f}",  # NeMo RL's name for the mean score.
    "validation/val_loss": "validation loss {:.4f}",
    "validation/loss": "validation loss {:.4f}",
    "validation-default/loss": "validation loss {:.4f}",
    "validation-default/accuracy": "validation accuracy {:.3f}",
}
# With several reward functions, each one's mean is shown after the sum.
_FUNCTIONS = {"train/reward": "train/reward/", "validation/accuracy": "validation/reward/"}
# Without a terminal, a phase is printed only after this long a silence.
_QUIET_SECONDS = 30


class Progress:
    """Shows a run on `stream`, which by default is standard error, or a notebook's output."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._total_steps = 0
        self._in_notebook = stream is None and is_notebook()
        self._cell: LiveOutput | None = None
        self._stream = stream or (sys.stdout if self._in_notebook else sys.stderr)  # Or it is red.
        self._last_printed = time.monotonic()
        self._step_times: deque[float] = deque(maxlen=50)
        console = Console(file=self._stream, force_terminal=self._stream.isatty())
        self._live = console.is_interactive and not self._in_notebook
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[note]}", style="dim", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,  # Drawing competes with training for the cores.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._steps = self._bars.add_task("steps", note="")
        self._phase = self._bars.add_task("", visible=False, note="")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._cell:
            self._bars.update(self._phase, visible=False)
            self._redraw_cell()
        if self._live:
            with suppress(OSError):
                self._bars.stop()

    def begin(self, step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._bars.update(self._steps, completed=step, total=total_steps, visible=total_steps > 0)
        if self._live:  # Not sooner: downloads draw bars of their own.
            self._bars.start()
        if self._in_notebook:
            self._cell = LiveOutput(self._bars.make_tasks_table(self._bars.tasks))

    def phase(self, name: str, done: int, total: int) -> None:
        self._bars.update(
            self._phase, description=printable(name), completed=done, total=total, visible=True
        )
        if self._cell:
            if self._cell.is_due():
                self._redraw_cell()
        elif not self._live and time.monotonic() - self._last_printed >= _QUIET_SECONDS:
            self.say(f"{name} {done}/{total}")

    def step(self, step: int, metrics: Mapping[str, float], hidden: Collection[str] = ()) -> None:
        if _STEP_TIME in metrics:
            self._step_times.append(metrics[_STEP_TIME])
        self._bars.update(self._steps, completed=step, note=self._time_left(step))
        self._bars.update(self._phase, visible=False)
        self._redraw_cell()
        shown = [
            _describe(name, metrics) for name in _SHOWN if name in metrics and name not in hidden
        ]
        self.say("  ".join([f"step {step}/{self._total_steps}", *shown]))

    def notice(self, text: str) -> None:
        self.say(text, style="yellow")

    def _redraw_cell(self) -> None:
        if self._cell:
            self._cell.show(self._bars.make_tasks_table(self._bars.tasks))

    def _time_left(self, step: int) -> str:
        if not self._step_times:
            return ""
        seconds = fmean(self._step_times) * max(self._total_steps - step, 0)
        return f"{timedelta(seconds=round(seconds))} left"

    def say(self, line: str, style: str = "") -> None:
        line = printable(line)
        self._last_printed = time.monotonic()
        with suppress(OSError):  # A reader that went away is no reason to lose the run.
            if self._live:
                self._bars.console.print(Text(line, style=style), soft_wrap=True)
            else:
                print(line, file=self._stream, flush=True)


def _describe(name: str, metrics: Mapping[str, float]) -> str:
    prefix = _FUNCTIONS.get(name)
    parts = [
        f"{part.removeprefix(prefix)} {value:.3f}"
        for part, value in metrics.items()
        if prefix and part.startswith(prefix)
    ]
    return _SHOWN[name].format(metrics[name]) + (f" ({', '.join(parts)})" if parts[1:] else "")
