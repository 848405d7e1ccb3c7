"""The samestep command, held at chosen moments so that a test can strike: PHASE,... train RECIPE

Once two steps are logged, rank 0 creates the file PHASE on reaching each of those phases, and goes
on when the test has removed it. With `refit`, a launcher's last rank waits so amid the weights.
"""

import os
import sys
import time
from pathlib import Path
from unittest import mock

from faulty_rank import Tapped, c10d

from samestep._commands.main import main
from samestep._run.reporter import Reporter

phases = set(sys.argv[1].split(","))


def pause_at(phase):
    log = Path("logs/exp_001/metrics.jsonl")
    if phase in phases and log.exists() and log.read_text().count("\n") >= 2:
        phases.remove(phase)
        Path(phase).touch()
        while Path(phase).exists():
            time.sleep(0.01)


def on_progress(self, phase, *counts, original=Reporter.on_progress):
    pause_at(phase)
    original(self, phase, *counts)


def register(name, group, original=c10d._register_process_group, alive=[]):  # noqa: B006
    alive.append(Tapped(group, lambda arrived: arrived.is_floating_point() and pause_at("refit")))
    original(name, alive[-1])


if __name__ == "__main__":
    Reporter.on_progress = on_progress
    if int(os.environ.get("RANK", "0")) + 1 == int(os.environ.get("WORLD_SIZE", "0")):
        mock.patch.object(c10d, "_register_process_group", register).start()
    sys.exit(main(sys.argv[2:]))
