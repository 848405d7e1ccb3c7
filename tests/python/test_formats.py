"""A checkpoint of format version 1 must always resume.

tests/fixtures/format_1 holds a run as the first release saved it, in the middle of its second
epoch. expected/ is how that release went on with UNNORMALISED, as its normalised advantages were
unbounded. format_1_smollm2 is a LoRA run that it saved with SmolLM2's tokenizer, less the
checkpoint's model/, which resuming does not read. Never write them anew: mend the reader instead.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import edit_json

import samestep
from samestep._errors import NotFound
from samestep._models.hub import fetch_tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"
SMOLLM2 = FIXTURE.with_name("format_1_smollm2")
UNNORMALISED = "grpo.normalize_rewards=false", "checkpointing.allow_changes=true"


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
    run = samestep.train("recipe.yaml", UNNORMALISED)
    assert list(steps_of(run)) == read_lines(FIXTURE / "expected/steps.jsonl")
    assert distance_from_the_release(run) < 1e-4
    info = json.loads((run.checkpoint / "training_info.json").read_text())
    assert (info["consumed_samples"], info["optimizer_updates"]) == (27, 9)


def test_format_1_resumes_under_its_own_recipe(folder):
    steps = list(steps_of(samestep.train("recipe.yaml")))
    expected = read_lines(FIXTURE / "expected/steps.jsonl")
    assert steps[0] == expected[0]
    assert [step["rows"] for step in steps] == [step["rows"] for step in expected]


@pytest.mark.parametrize(
    "loss",
    [{"has_optimizer_state": False}, {"optimizer_updates": 1}, {"epoch_offset": 3}],
    ids=["moments", "count of updates", "data position"],
)
def test_the_comparison_would_notice_what_a_reader_lost(folder, loss):
    edit_json(folder / "checkpoints/step_6/training_info.json", **loss)
    assert distance_from_the_release(samestep.train("recipe.yaml", UNNORMALISED)) > 1e-2


@pytest.fixture
def smollm2_run(tmp_path, monkeypatch):
    try:
        fetch_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", lambda name: None)
    except NotFound as error:
        pytest.skip(str(error))
    monkeypatch.chdir(shutil.copytree(SMOLLM2, tmp_path / "moved"))
    write_base_model(Path("model"))


def write_base_model(folder):
    """By whole numbers, so that every machine gives the weights that the checkpoint expects."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tensors = transformers.LlamaForCausalLM(config).state_dict()
    del tensors["lm_head.weight"]
    for name, tensor in tensors.items():
        steps = (torch.arange(tensor.numel()) + len(name)) ** 2 % 251 - 125
        tensor.copy_(steps.view_as(tensor) / 256)
    save_file(tensors, folder / "model.safetensors")


def scored_rows(samples):
    """The ids of the rows that the fixture's reward got in groups of this size."""
    calls = [line.split() for line in Path("scored.txt").read_text().splitlines()]
    return [int(row) for row, size in calls if int(size) == samples]


@pytest.mark.parametrize("stop", [8, 5])
def test_format_1_keeps_its_position_and_held_out_rows_though_its_ids_change(
    smollm2_run, capsys, stop
):
    """The first release went on with the rows 9, 0, 12, 3, 14, 2, 5, 18, 1 and 8, and validated on
    16, 10, 15 and 20. Row 12 spells control tokens, and as text it is too long."""
    samestep.train("recipe.yaml", [f"grpo.max_num_steps={stop}"])
    said = capsys.readouterr().err
    assert "9 training prompts have other token ids" in said
    assert "1 rows have become too long" in said
    run = samestep.train("recipe.yaml")
    assert scored_rows(4)[:9] == [9, 0, 3, 14, 2, 5, 18, 1, 8]
    assert scored_rows(1) == [16, 10, 15, 20] * 2
    first_list = read_lines(run.log_dir / "rollouts.jsonl")[1]
    assert "List:\n\n0" in first_list["prompt"] and 1116 in first_list["prompt_ids"]


def test_format_1_adopts_its_present_reward_and_is_then_held_to_it(smollm2_run):
    rewards = Path("rewards.py")
    rewards.write_text(rewards.read_text().replace("% 2", "% 3"))
    assert samestep.train("recipe.yaml", ["grpo.max_num_steps=4"]).checkpoint.name == "step_4"
    rewards.write_text(rewards.read_text().replace("% 3", "% 2"))
    with pytest.raises(samestep.InputError, match=r"rewards.py\): has changed"):
        samestep.train("recipe.yaml")


def test_format_1_still_refuses_other_rows(smollm2_run):
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("Plain pink", "Plain teal"))
    with pytest.raises(samestep.InputError, match="its rows differ"):
        samestep.train("recipe.yaml")
