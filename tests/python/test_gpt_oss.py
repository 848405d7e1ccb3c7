"""gpt-oss's published form. The other files test its layers with every family."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_adapters import ONE_STEP, distance, ours
from test_layouts import FP32
from tiny_models import copy_with, edit_json, load_oracle
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import samestep

FAMILY = "gpt_oss_moe_stacked"
FIRST = "model.layers.0.mlp.experts.gate_up_proj"


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    """Random MXFP4 experts, and the same as transformers widens them."""
    root = tmp_path_factory.mktemp("mxfp4")
    packed, wide = (shutil.copytree(models(FAMILY, intermediate_size=96), root / n) for n in "pw")
    dice, codes, values = torch.Generator().manual_seed(0), {}, {}
    for name, stack in load_file(packed / "model.safetensors").items():
        if stack.dim() == 3:
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=dice)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=dice)
            codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(wide, lambda tensors: tensors | values)
    rewrite(packed, lambda tensors: {n: t for n, t in tensors.items() if n not in values} | codes)
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return packed, wide


def test_mxfp4_trains_as_its_widened_values_do(folders, new_workspace):
    packed, wide = folders
    assert distance(ours(packed), load_oracle(wide)) < 1e-4
    exports = [new_workspace(each).train(ONE_STEP, FP32).checkpoint / "model" for each in folders]
    first, second = (load_file(each / "model.safetensors") for each in exports)
    assert first.keys() == second.keys()
    assert all(first[name].equal(second[name]) for name in first)
    assert distance(ours(exports[0]), load_oracle(exports[0])) < 1e-4


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("_scales", lambda scales: scales.fill_(255), "_scales holds NaN"),
        ("_scales", lambda scales: scales[:, 1:].contiguous(), "_scales has shape"),
        ("_blocks", lambda blocks: blocks.float(), "MXFP4 needs U8"),
    ],
)
def test_damaged_mxfp4_is_refused(folders, tmp_path, suffix, change, words):
    folder, name = shutil.copytree(folders[0], tmp_path / "model"), FIRST + suffix
    rewrite(folder, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(samestep.InputError, match=words):
        samestep.Model(folder)


@pytest.mark.parametrize("key", ["swiglu_limit", "swiglu_alpha"])
def test_other_clamps_are_refused(models, tmp_path, key):
    with pytest.raises(samestep.InputError, match=f"{key} must be"):
        samestep.Model(copy_with(models(FAMILY), tmp_path / "model", **{key: 3.0}))
