"""DeepSeek-V3's kin and published forms. The other files test its layers with every family."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from test_adapters import ONE_STEP, distance, ours
from test_gpt_oss import rewrite
from test_layouts import FP32
from tiny_models import copy_with, load_oracle, write_model

import samestep

FAMILY = "deepseek_moe"
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
KIN = {
    "Moonlight": {"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite", "rope_parameters": PLAIN_ROPE},
    "halves and biases": {"rope_interleave": False, "attention_bias": True, "v_head_dim": 44},
}


@pytest.mark.parametrize("name", KIN)
def test_its_kin_train_and_export(tmp_path, new_workspace, name):
    (folder := tmp_path / "model").mkdir()
    write_model(folder, FAMILY, **KIN[name])
    assert distance(ours(folder), load_oracle(folder)) < 1e-4
    run = new_workspace(folder).train(ONE_STEP, FP32)
    assert run.metrics[0]["train/max_logprob_gap"] == 0
    assert distance(ours(run.checkpoint), load_oracle(run.checkpoint / "model")) < 1e-4


def test_the_layer_for_multi_token_prediction_is_carried(models, tmp_path, new_workspace):
    folder, name = (
        shutil.copytree(models(FAMILY), tmp_path / "model"),
        "model.layers.2.enorm.weight",
    )
    rewrite(folder, lambda tensors: tensors | {name: torch.arange(64.0)})
    exported = new_workspace(folder).train(ONE_STEP).checkpoint / "model"
    assert load_file(exported / "model.safetensors")[name].equal(torch.arange(64.0))


def test_block_fp8_is_served_though_kv_b_proj_is_read_by_head(models, tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    packed = copy_with(models(FAMILY), tmp_path / "packed", quantization_config=config)
    wide = shutil.copytree(models(FAMILY), tmp_path / "wide")
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    codes = (load_file(wide / "model.safetensors")[name] * 256).to(torch.float8_e4m3fn)
    scale = {f"{name}_scale_inv": torch.full((1, 1), 1 / 256)}
    rewrite(packed, lambda tensors: tensors | {name: codes} | scale)
    rewrite(wide, lambda tensors: tensors | {name: codes.float() / 256})
    assert distance(ours(packed), load_oracle(wide)) < 1e-4


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 4}, "n_group must divide"),
        ({"topk_group": 1}, "fewer experts than num_experts_per_tok"),
        ({"v_head_dim": 13}, "multiple of 32"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(models, tmp_path, config, words):
    with pytest.raises(samestep.InputError, match=words):
        samestep.Model(copy_with(models(FAMILY), tmp_path / "model", **config))
