"""Samestep's side again, with the experts' default tiles and with tuned ones."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness import process
from harness.contest import Contest
from harness.machine import CACHE
from harness.side import Side

DEFAULT, TUNED = "Samestep, default tiles", "Samestep, tuned tiles"
# With no time, the tuner writes the defaults, which then hide any bundled file.
_TUNING_SECONDS = {DEFAULT: 0, TUNED: 40}


def sides(contest: Contest, ours: Side, model: Path, batch_sizes: Sequence[int]) -> list[Side]:
    made = []
    for name, seconds in _TUNING_SECONDS.items():
        print(f"Tuning for {seconds} s", flush=True)
        folder = CACHE / "tiles" / f"{model.name}-{seconds}s"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        options = ["--model", model, "--save-dir", folder, "--time-budget", str(seconds)]
        sizes = ["--batch-size", *map(str, batch_sizes)]
        with contest.attempt(name):
            process.run([sys.executable, "-m", "samestep", "tune", *options, *sizes])
            if not any(folder.iterdir()):
                raise process.CannotRun(f"the tuner wrote nothing into {folder}")
            variables = {"VLLM_TUNED_CONFIG_FOLDER": str(folder)}
            made.append(replace(ours, name=name, variables=variables))
    return made
