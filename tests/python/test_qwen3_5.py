"""Qwen3.5 as it is published: inside a multimodal checkpoint, beside layers for multi-token
prediction. The other files test its text model with every family."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_adapters import LORA, ONE_STEP, distance, ours
from test_config_settings import train
from test_layouts import FP32
from tiny_models import edit_json, load_oracle, randomise

import samestep
from samestep._commands.main import main

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
PREDICTOR = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16()}


def load_whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def published(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    shutil.copytree(models("qwen3_5_moe_stacked"), folder, dirs_exist_ok=True)
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    vision = VISION | {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=False)
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | PREDICTOR, weights, {"format": "pt"})
    (folder / "generation_config.json").unlink()
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def test_the_text_model_is_trained_and_the_rest_is_carried_untouched(published, new_workspace):
    assert distance(ours(published), load_whole(published)) < 1e-4
    run = new_workspace(published).train(ONE_STEP, FP32)
    assert run.metrics[0]["train/max_logprob_gap"] == 0
    exported = run.checkpoint.parent / "exported"
    assert main(["export", str(run.checkpoint), str(exported)]) == 0
    before = load_file(published / "model.safetensors")
    for folder in (run.checkpoint / "model", exported):
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys()
        same = {name for name in before if before[name].equal(after[name])}
        assert same == {name for name in before if name.startswith(("mtp.", "model.visual."))}
        assert (folder / "preprocessor_config.json").exists()
        for oracle in (load_whole(folder), load_oracle(folder)):
            assert distance(ours(folder), oracle) < 1e-4


def test_an_fp8_checkpoints_other_tensors_are_widened_with_the_rest(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "fp8")
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=fp8)
    codes = PREDICTOR["mtp.fc.weight"].to(torch.float8_e4m3fn)
    stored = {"mtp.fc.weight": codes, "mtp.fc.weight_scale_inv": torch.tensor([[0.5]])}
    save_file(load_file(folder / "model.safetensors") | stored, folder / "model.safetensors")
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported["mtp.fc.weight"].equal(PREDICTOR["mtp.fc.weight"] / 2)
    assert "mtp.fc.weight_scale_inv" not in exported


def test_its_adapter_has_the_names_of_the_class_that_the_config_gives(published, new_workspace):
    run = new_workspace(published).train(ONE_STEP, FP32, LORA, "policy.lr=0.01")
    adapted = PeftModel.from_pretrained(load_whole(published), run.checkpoint / "model")
    assert distance(ours(run.checkpoint), adapted) < 1e-4
    assert distance(ours(published), adapted) > 0.02


@pytest.mark.parametrize("load", [load_whole, load_oracle])
def test_an_adapter_of_either_class_is_read(published, tmp_path, load):
    targets = ["q_proj", "in_proj_qkv", "in_proj_a", "shared_expert_gate"]
    model = get_peft_model(load(published), LoraConfig(r=4, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.08)
    model.save_pretrained(tmp_path)
    assert distance(ours(tmp_path), model.eval()) < 1e-4


@pytest.mark.parametrize("nests", [False, True])
def test_an_override_reaches_the_text_model(published, new_workspace, tmp_path, nests):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    overrides = {"rope_parameters": yarn}
    run = train(new_workspace(published), {"text_config": overrides} if nests else overrides)
    wanted = shutil.copytree(published, tmp_path / "wanted") / "config.json"
    text = json.loads(wanted.read_text())["text_config"]
    text["rope_parameters"] |= yarn
    edit_json(wanted, text_config=text)
    oracle = load_whole(wanted.parent)
    assert distance(ours(published), oracle) > 1e-3
    assert distance(ours(run.checkpoint / "model"), oracle) < 1e-4
    assert distance(ours(wanted.parent), load_whole(run.checkpoint / "model")) < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"norm_topk_prob": False},
        {"layer_types": ["linear_attention"]},
        {"linear_num_value_heads": 5},
    ],
)
def test_a_variant_that_it_would_compute_wrongly_is_refused(published, tmp_path, change):
    config = shutil.copytree(published, tmp_path / "model") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | change)
    with pytest.raises(samestep.InputError, match=rf"text_config\..*{next(iter(change))}"):
        samestep.Model(config.parent)
