"""A checkpoint of format version 1 must always resume.

tests/fixtures/format_1 holds a run as the first release saved it, in the middle of its second
epoch, and in expected/ how that release went on. Never write it anew: mend the reader instead.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import edit_json

import samestep

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "moved"))
    return Path.cwd()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def steps_of(run):
    rollouts = read_lines(run.log_dir / "rollouts.jsonl")
    for metrics in run.metrics:
        groups = [group for group in rollouts if group["step"] == metrics["step"]]
        yield {
            "step": metrics["step"],
            "lr": pytest.approx(metrics["train/lr"], rel=1e-12),
            "rows": [group["row"] for group in groups],
            "token_ids": [sample["token_ids"] for group in groups for sample in group["samples"]],
        }


def distance_from_the_release(run):
    """The largest relative one, over masters and moments. CPUs differ by their rounding."""
    distances = []
    for name in ("master", "exp_avg", "exp_avg_sq"):
        ours = load_file(run.checkpoint / f"state/{name}.safetensors")
        theirs = load_file(FIXTURE / f"expected/{name}.safetensors")
        assert ours.keys() == theirs.keys()
        distances += [(ours[key] - theirs[key]).norm() / theirs[key].norm() for key in theirs]
    return torch.stack(distances).max()


@pytest.mark.parametrize("kernels", ["", "portable"], ids=["fastest", "portable"])
def test_format_1_goes_on_as_it_did_in_the_first_release(folder, monkeypatch, kernels):
    monkeypatch.setenv("SAMESTEP_KERNELS", kernels)
    run = samestep.train("recipe.yaml")
    assert list(steps_of(run)) == read_lines(FIXTURE / "expected/steps.jsonl")
    assert distance_from_the_release(run) < 1e-4
    info = json.loads((run.checkpoint / "training_info.json").read_text())
    assert (info["consumed_samples"], info["optimizer_updates"]) == (27, 9)


@pytest.mark.parametrize(
    "loss",
    [{"has_optimizer_state": False}, {"optimizer_updates": 1}, {"epoch_offset": 3}],
    ids=["moments", "count of updates", "data position"],
)
def test_the_comparison_would_notice_what_a_reader_lost(folder, loss):
    edit_json(folder / "checkpoints/step_6/training_info.json", **loss)
    assert distance_from_the_release(samestep.train("recipe.yaml")) > 1e-2
