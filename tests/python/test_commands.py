"""Exit statuses and messages."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys

import pytest
import torch
from processes import Job
from safetensors.torch import load_file, save_file
from tiny_models import edit_json
from workspace import Workspace

from samestep._commands.main import main

NORM = "model.norm.weight"


def config(**changes):
    return lambda work: edit_json(work.model / "config.json", **changes)


def write(name, text):
    return lambda work: (work.folder / name).write_text(text)


def weights(change):
    def edit(work):
        path = work.model / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | change
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)

    return edit


def truncate_weights(work):
    path = work.model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


GOOD_ROW = '{"input": "a", "output": "1"}\n'
FAULTS = {
    "misspelt key": ("grpo.num_promts_per_step=4", ["did you mean grpo.num_prompts_per_step"]),
    "bad value": ("policy.generation.top_p=2", ["policy.generation.top_p"]),
    "bad yaml": (write("tiny.yaml", "grpo:\n  seed: [1\n"), ["tiny.yaml:"]),
    "bad row": (write("rows.jsonl", GOOD_ROW * 5 + "{oops\n"), ["rows.jsonl", "6"]),
    "row without a question": (
        write("rows.jsonl", GOOD_ROW * 5 + '{"output": 1}\n'),
        ["rows.jsonl", "6"],
    ),
    "too few rows": (write("rows.jsonl", GOOD_ROW), ["1 usable rows", "num_prompts_per_step"]),
    "broken reward": (
        write("rewards.py", "import nothing_of_this_name"),
        ["rewards.py", "nothing_of"],
    ),
    "no model": ("policy.model_name=./not/here", ["./not/here"]),
    "too long": ("policy.max_total_sequence_length=513", ["max_position_embeddings is 512"]),
    "bad config": (write("model/config.json", "{"), ["config.json"]),
    "architecture": (config(model_type="gpt2"), ["config.json", "gpt2", "llama, qwen2, qwen3"]),
    "classifier": (config(architectures=["LlamaForSequenceClassification"]), ["SequenceClass"]),
    "activation": (config(hidden_act="gelu"), ["config.json", "hidden_act", "gelu"]),
    "rope": (config(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), ["rope_type", "dyn"]),
    "window": (config(use_sliding_window=True), ["use_sliding_window"]),
    "quantised": (config(quantization_config={"quant_method": "awq"}), ["quantization_config"]),
    "dropout": (config(attention_dropout=0.1), ["attention_dropout"]),
    "heads": (config(num_key_value_heads=3), ["num_key_value_heads"]),
    "small vocabulary": (config(vocab_size=200), ["data.train: prompt 1", "tokenizer"]),
    "wrong shape": (config(intermediate_size=99), ["model.safetensors", "gate_proj", "[99, 64]"]),
    "truncated": (truncate_weights, ["model.safetensors"]),
    "missing tensor": (weights({NORM: None}), [NORM, "missing"]),
    "extra tensor": (weights({"model.extra": torch.ones(1)}), ["model.extra"]),
    "integers": (weights({NORM: torch.ones(64, dtype=torch.int8)}), [NORM, "I8"]),
    "nan": (weights({NORM: torch.full([64], torch.nan)}), [NORM, "NaN"]),
    "untied": (weights({"lm_head.weight": torch.ones(261, 64)}), ["tie_word_embeddings"]),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    work = Workspace(tmp_path_factory.mktemp("trained"), models("llama"))
    work.train()
    return work


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_exits_with_2_names_its_place_and_touches_nothing(
    fault, trained, tmp_path, capsys
):
    work = Workspace(tmp_path, shutil.copytree(trained.model, tmp_path / "model"))
    shutil.copytree(trained.checkpoints, work.checkpoints)
    saved = work.checkpoint_bytes()
    spoil, parts = FAULTS[fault]
    overrides = [spoil] if isinstance(spoil, str) else []
    if callable(spoil):
        spoil(work)

    status = main(
        [
            "train",
            str(work.recipe),
            "grpo.max_num_steps=4",
            "checkpointing.allow_changes=true",
            *overrides,
        ]
    )

    message = capsys.readouterr().err
    assert status == 2
    assert [part for part in parts if part not in message] == [], message
    assert work.checkpoint_bytes() == saved
    assert not (tmp_path / "logs").exists()


def test_the_config_flag_may_stand_among_the_overrides(work):
    assert main(["train", "grpo.seed=3", "--config", str(work.recipe), "grpo.max_num_steps=1"]) == 0
    assert work.saved_steps() == [1]


def test_check_judges_a_run(trained, capsys):
    logs = str(trained.folder / "logs/exp_001")
    no_gap = 'max(data["train/max_logprob_gap"]) == 0'
    assert main(["check", logs, no_gap, 'len(data["train/loss"]) == 3']) == 0
    assert main(["check", logs, no_gap, 'min(data["train/reward"]) > 1']) == 1
    assert capsys.readouterr().out.count("FAIL") == 1
    assert main(["check", logs, "__import__('os')"]) == 2


def test_tensorboard_holds_the_same_curve(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained.folder / "logs/exp_001/tensorboard")).Reload()
    wanted = [row["train/reward"] for row in trained.log()]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(wanted)


def test_the_cpp_example_learns_with_no_python(models, tmp_path, request):
    program = request.config.rootpath / "build/train_without_python"
    if not program.exists():
        pytest.skip("run `make example` first")
    assert "python" not in subprocess.getoutput(f"ldd '{program}' | cut -d= -f1")
    lines = subprocess.check_output([program, models("qwen3"), tmp_path], text=True).splitlines()
    assert float(lines[-1].split()[3]) > float(lines[0].split()[3]) + 0.3
    assert {line.split()[5] for line in lines} == {"0"}
    assert json.loads((tmp_path / "step_30/training_info.json").read_text())["format_version"] == 2


def test_a_cache_too_large_for_memory_is_reported_plainly(work, capsys):
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**37, hard))  # Whatever the system would overcommit.
    try:
        assert main(["train", str(work.recipe), "policy.generation.cache_tokens=2e9"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    assert "out of memory" in capsys.readouterr().err


def test_without_the_hub_the_demo_says_so_and_a_tiny_model_learns(tmp_path, request):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, request.config.rootpath / "examples/demo/run.py"]
    said = subprocess.check_output(command, cwd=tmp_path, env=os.environ | offline, text=True)
    assert "tiny generated model instead" in said
    before, after = re.search(r"questions: (.+)% -> (.+)%", said).groups()
    assert float(after) > float(before) + 25


GATES = (
    """gates.exact='max(data["train/max_logprob_gap"]) == 0'""",
    """gates.long='len(data["train/loss"]) > 3'""",
)
VERDICTS = """\
PASS  exact: max(data["train/max_logprob_gap"]) == 0
      0 == 0
FAIL  long: len(data["train/loss"]) > 3
      3 > 3
"""


def test_train_judges_the_gates_when_it_ends_and_again_when_rerun(work, capsys):
    command = ["train", str(work.recipe), *GATES]
    for trains in (True, False):
        assert main(command) == 1
        out, err = capsys.readouterr()
        assert (out, "step 3/3" in err) == (VERDICTS, trains)
    assert main([*command, "gates.long=null"]) == 0
    assert capsys.readouterr().out == VERDICTS.partition("FAIL")[0]


def test_under_torchrun_the_verdicts_are_printed_once(work):
    isolated = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"'
    if subprocess.run(["env", *isolated, "sh", "true"], capture_output=True).returncode:
        pytest.skip("`unshare` and `ip` cannot make a network namespace here")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    meeting = "--master-addr=127.0.0.1", "--master-port=29500"
    train = "-m", "samestep", "train", work.recipe, "cluster.gpus_per_node=2", *GATES
    job = Job([*isolated, "sh", *torchrun, *meeting, *train], work.folder)
    try:
        assert job.wait() == 1
    finally:
        job.kill()
    assert VERDICTS in job.said and job.said.count("PASS  ") == 1
