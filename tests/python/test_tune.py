"""samestep tune, and what runs make of tuned config files."""

import json
import re
from pathlib import Path

import pytest
from published_shapes import QWEN3_30B
from test_quantised import CONFIGS, write_pair

import samestep
from samestep._commands.main import main

VLLM_FILES = sorted(Path(__file__).parents[3].glob("shared/data/vllm-moe-configs/*.json"))
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 4}
FP8 = {"quantization_config": CONFIGS["fp8"]}


@pytest.fixture
def tune(capfd):
    def run(*words, status=0):
        assert main(["tune", *map(str, words)]) == status
        return "".join(capfd.readouterr())

    return run


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | changes))
    return folder


def default_file(tune, model, folder):
    tune("--model", model, "--save-dir", folder, "--time-budget", 0)
    [path] = folder.iterdir()
    return path


@pytest.mark.parametrize(
    ("changes", "flags", "sizes", "suffix"),
    [
        (FP8, ["--tp-size", 2], "E=128,N=384", ",dtype=fp8_w8a8,block_shape=[128,128]"),
        (FP8, ["-tp", 16, "-enable-ep"], "E=8,N=768", ",dtype=fp8_w8a8,block_shape=[128,128]"),
        (FP8, ["-tp", 16, "--dtype", "bfloat16", "--tune"], "E=128,N=48", ""),
        ({}, ["-tp", 24, "--dtype", "mxfp8"], "E=128,N=32", ",dtype=fp8_w8a8,block_shape=[1,32]"),
        ({}, ["-tp", 32, "--dtype", "float32"], "E=128,N=24", ",dtype=float32"),
    ],
)
def test_the_name_follows_the_config_and_the_flags(tune, tmp_path, changes, flags, sizes, suffix):
    model, saved = config_only(tmp_path, **changes), tmp_path / "new" / "folder"
    said = tune("--model", model, *flags, "--save-dir", saved, "--time-budget", 0)
    [path] = saved.iterdir()
    assert re.fullmatch(rf"{sizes},device_name=[^\s,]+{re.escape(suffix)}\.json", path.name)
    assert len(json.loads(path.read_text())) == 18
    assert f"The loader finds it, given VLLM_TUNED_CONFIG_FOLDER={saved}" in said


def test_fault_tuning_an_fp8_model_finds_what_was_tuned_for_it(tune, tmp_path, capfd):
    model, _ = write_pair(tmp_path, "fp8")
    expected = samestep.Model(model).logprobs([range(99)])
    said = tune("--model", model, "--batch-size", 64, 1, "--time-budget", 600)
    [path] = (tmp_path / "settings/samestep/moe-configs").iterdir()
    assert ",dtype=fp8_w8a8,block_shape=[128,128]" in path.name
    assert re.findall(r"(?m)^ +(\d+) +[\d.]+ +[\d.]+ +[\d.]+x +[1-9]", said) == ["1", "64"]
    assert "The loader finds it" in said.splitlines()

    assert samestep.Model(model).logprobs([range(99)]) == expected
    assert f"Experts use the tiles of {path}" in capfd.readouterr().err
    assert "Here: in use" in tune("--inspect", path)


def test_tuning_again_keeps_the_other_batch_sizes(tune, models, tmp_path):
    path = default_file(tune, models("granite_moe"), tmp_path)
    path.write_text(json.dumps({"9": TILES, "2": TILES}))
    flags = "--save-dir", tmp_path, "--time-budget", 0, "--batch-size", 2, 100
    tune("--model", models("granite_moe"), *flags)
    widths = {key: entry["BLOCK_SIZE_N"] for key, entry in json.loads(path.read_text()).items()}
    assert list(widths) == ["2", "9", "100"]
    assert widths["9"] == 32 != widths["2"]

    hurried = "--save-dir", tmp_path, "--time-budget", 1e-6, "--batch-size", 9, 50
    assert "no time to search" in tune("--model", models("granite_moe"), *hurried)
    entries = json.loads(path.read_text())
    assert (list(entries), entries["9"]["BLOCK_SIZE_N"]) == (["2", "9", "50", "100"], 32)


def test_a_place_that_cannot_be_written_is_refused_first(tune, models, tmp_path):
    path = default_file(tune, models("granite_moe"), tmp_path)
    path.unlink()
    path.mkdir()
    (tmp_path / "loop").symlink_to("loop")
    for folder in (tmp_path, tmp_path / "loop" / "inside"):
        said = tune("--model", models("granite_moe"), "--save-dir", folder, status=2)
        assert "Name another --save-dir" in said
    assert "no model folder" in tune("--model", "~nobody-at-all/model", status=2)


def test_a_tuned_run_ends_with_the_same_bytes(
    tune, new_workspace, models, tmp_path, monkeypatch, capfd
):
    model = models("nemotron_super_moe_stacked")
    plain, tuned = new_workspace(model), new_workspace(model)
    plain.train()
    assert capfd.readouterr().err.count("Experts use default tiles") == 1
    path = default_file(tune, model, tmp_path)
    path.write_text(json.dumps({"triton_version": "3.4.0", "1": TILES | {"BLOCK_SIZE_M": 3}}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    tuned.train()
    assert capfd.readouterr().err.count(f"Experts use the tiles of {path}") == 1
    assert tuned.state_bytes() == plain.state_bytes()


def test_keys_that_are_not_used_may_hold_anything(tune, models, tmp_path, monkeypatch, capfd):
    model = models("qwen3_moe")
    path = default_file(tune, model, tmp_path)
    anything = {
        "grf_mode": "256",
        "USE_TMA": True,
        "maxnreg": None,
        "ms": [0.5, float("nan"), -float("inf")],
        "made": {"by": "\x1b[2J", "BLOCK_SIZE_M": 0},
        "seed": 2**70,
        "\x1b[2J" + "é" * 99: "",
    } | {f"k{i}": i for i in range(99)}
    ungrouped = {"BLOCK_SIZE_M": 7, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64}  # As Intel's files are.
    path.write_text(json.dumps(anything | {"1": anything | TILES, "8": ungrouped, "notes": {}}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    samestep.Model(model).logprobs([range(9)])
    assert f"Experts use the tiles of {path}" in capfd.readouterr().err

    said = tune("--inspect", path)
    assert "Here: in use" in said
    assert said.strip().splitlines()[-2].split()[:4] == ["1", '"256"', "true", "null"]
    assert "\x1b" not in said

    tune("--model", model, "--save-dir", tmp_path, "--time-budget", 0, "--batch-size", 2)
    saved = json.loads(path.read_text())
    assert (saved["1"]["BLOCK_SIZE_M"], saved["8"]["BLOCK_SIZE_M"]) == (16, 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"1": {"BLOCK_SIZE_M": 16', "not valid JSON"),
        (b"\xff\xfe{\0}\0", "not valid JSON"),
        (b"[" * 5000, "levels deep"),
        (b" " * 2**21, "2097152 bytes"),
        ([TILES], "must hold an object"),
        ({}, "holds no batch size"),
        ({"one": TILES}, '"one" is not a number of tokens'),
        ({"9" * 30: TILES}, "is not a number of tokens"),
        ({"1": 16}, "must hold an object"),
        ({"1": {"tile_m": 16}}, "BLOCK_SIZE_M of batch size 1 is missing"),
        ({"1": TILES, "8": TILES | {"BLOCK_SIZE_N": 0}}, "BLOCK_SIZE_N of batch size 8 must be"),
        ({"1": TILES | {"BLOCK_SIZE_K": -128}}, "not -128"),
        ({"1": TILES | {"BLOCK_SIZE_M": 2**62}}, "must be from 1 to 1024"),
        ({"1": TILES | {"num_stages": 2**63}}, "num_stages of batch size 1 must be"),
        ({"1": TILES | {"GROUP_SIZE_M": "4"}}, "is not a whole number"),
        (None, "file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_damaged_or_impossible_file_is_named_and_passed_over(
    tune, models, tmp_path, monkeypatch, capfd, content, cause
):
    model = models("qwen3_moe")
    expected = samestep.Model(model).logprobs([range(40)])
    path = default_file(tune, model, tmp_path)
    path.unlink()
    if content is None:
        path.mkdir()
    else:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    assert samestep.Model(model).logprobs([range(40)]) == expected
    [line] = [line for line in capfd.readouterr().err.splitlines() if "Passing over" in line]
    assert str(path) in line
    assert cause in line


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["-tp", 5], "--tp-size 5 must divide the experts' width, 768"),
        ({}, ["-tp", 0], "--tp-size 0 must divide"),
        ({}, ["-tp", 3, "-enable-ep"], "must divide the number of experts, 128"),
        (FP8, ["-tp", 4], "192 wide, which cuts through the weights' blocks of 128"),
        ({}, ["--batch-size", 0], "--batch-size must be from 1"),
        ({}, ["--time-budget", "nan"], "--time-budget must be"),
        ({}, ["--save-dir", "/dev/null/x"], "Name another --save-dir"),
        ({"moe_intermediate_size": 2**24}, [], "which this machine lacks"),
        ({"model_type": "qwen3", "intermediate_size": 8}, [], "a model without experts"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quant_method"),
    ],
)
def test_bad_input_is_refused_before_any_work(tune, tmp_path, changes, flags, message):
    said = tune("--model", config_only(tmp_path, **changes), *flags, status=2)
    assert message in said
    assert "Tuning" not in said


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("E=8,N=64,device_name=NVIDIA_L40S,dtype=int8_w8a16", "A look-up on that device finds it"),
        ("E=8,N=64,device_name=NVIDIA_L40S,block_shape=[128,128]", "a block_shape but no dtype"),
        ("E=8,N=64,device_name=NVIDIA_L40S,dtype=float16", 'Remove ",dtype=float16"'),
        ("E=8,N=64,device_name=NVIDIA_L40S,dtype=float8", "no look-up writes dtype=float8"),
        ("E=8,N=64,device_name=X,dtype=fp8_w8a8,block_shape=[128, 128]", "with no space"),
        ("E=8,N=64,device_name=NVIDIA L40S", "spells this device NVIDIA_L40S"),
        ("E=8,N=64,device_name=NVIDIA_H200_NVL", "spells this device NVIDIA_H200"),
        ("E=8,N=64,device_name=X,backend=other", "for another kernel"),
        ("E=8,N=64,device_name=NVIDIA_H100", "H100 cards report longer names"),
        ("N=64,E=8,device_name=X", "it must be E="),
    ],
)
def test_inspect_explains_a_name(tune, tmp_path, name, verdict):
    path = tmp_path / f"{name}.json"
    path.write_text(json.dumps({"4": TILES, "2": {"kpack": 2}}))
    said = tune("--inspect", path)
    assert verdict in said
    assert ("No look-up can reach" in said) != ("finds it" in said)
    assert [line.split() for line in said.strip().splitlines()[-2:]] == [
        ["4", "16", "32", "64", "4", "-"],
        ["2", "-", "-", "-", "-", "2"],
    ]


def test_inspect_goes_on_past_a_file_that_it_cannot_read(tune, tmp_path):
    (tmp_path / "good.json").write_text(json.dumps({"4": TILES}))
    said = tune("--inspect", tmp_path / "absent.json", tmp_path / "good.json", status=2)
    assert "BLOCK_SIZE_M" in said
    assert "absent.json" in said


@pytest.mark.skipif(not VLLM_FILES, reason="../shared/data/vllm-moe-configs is absent")
def test_inspect_reads_vllms_own_files(tune):
    for path in VLLM_FILES:
        said = tune("--inspect", path)
        entries = json.loads(path.read_text())
        entries.pop("triton_version", None)
        rows = [line.split() for line in said.strip().splitlines()[-len(entries) :]]
        assert [(row[0], sorted(x for x in row[1:] if x != "-")) for row in rows] == [
            (tokens, sorted(map(json.dumps, fields.values()))) for tokens, fields in entries.items()
        ]
        unreachable = re.search("dtype=(bf16|int8_w8a8)|backend=", path.name) is not None
        assert ("No look-up can reach" in said) == unreachable, path.name
