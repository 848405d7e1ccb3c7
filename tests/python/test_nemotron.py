"""What only Nemotron-H has: its configs' forms, its bias, and tensors that are only passengers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, load_oracle, oracle_logprobs, write_model
from workspace import series

import samestep

IDS = list(range(5, 250, 3))
MEGATRON = "policy.megatron_cfg.enabled=true"


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models("nemotron_nano_moe"), tmp_path / "model")


def logprobs(folder):
    return samestep.Model(folder).logprobs([IDS])


def as_published(folder):
    """Python's json module writes a bare Infinity, which is not JSON."""
    edit_json(
        folder / "config.json",
        ["layers_block_type"],
        hybrid_override_pattern="MEM*E",
        time_step_limit=[0.0, math.inf],
        auto_map={"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        note='an "Infinity", \\" NaN',
    )


def test_published_and_earlier_config_forms_give_the_same_bits(folder):
    expected = logprobs(folder)
    as_published(folder)
    assert logprobs(folder) == expected
    names = ["mamba", "moe", "mamba", "attention", "moe"]
    edit_json(folder / "config.json", ["hybrid_override_pattern"], layers_block_type=names)
    assert logprobs(folder) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"hybrid_override_pattern": "MM", "use_conv_bias": False, "conv_kernel": 2, "n_groups": 1},
        {"hybrid_override_pattern": "*E", "norm_topk_prob": False, "mlp_bias": True},
        {"hybrid_override_pattern": "*E", "n_group": 3, "topk_group": 2},
    ],
)
def test_models_without_attention_or_without_mamba(tmp_path, changes):
    write_model(tmp_path, "nemotron_super_moe_stacked", **changes)
    model = samestep.Model(tmp_path, "float32")
    [[sample]] = model.generate([IDS], max_new_tokens=20)
    expected = oracle_logprobs(load_oracle(tmp_path), IDS + sample.token_ids)[len(IDS) - 1 :]
    assert (torch.tensor(sample.logprobs) - expected).abs().max() < 1e-4


def test_the_export_keeps_mtp_tensors_names_and_an_unrounded_bias(folder, new_workspace):
    as_published(folder)
    mtp = {
        "mtp.layers.0.eh_proj.weight": torch.randn(64, 128).half(),
        "mtp.layers.1.steps": torch.arange(3),
    }
    before = load_file(folder / "model.safetensors") | mtp
    save_file(before, folder / "model.safetensors")
    work = new_workspace(folder)
    work.train("grpo.max_num_steps=1")
    export = work.train("grpo.max_num_steps=2").checkpoint / "model"  # After a resume, too.

    after = load_file(export / "model.safetensors")
    assert after.keys() == before.keys()
    assert "backbone.layers.1.mixer.experts.5.up_proj.weight" in after
    for name in [*mtp, "backbone.layers.1.mixer.gate.e_score_correction_bias"]:
        assert (after[name].dtype, after[name].tolist()) == (
            before[name].dtype,
            before[name].tolist(),
        )
    config = json.loads((export / "config.json").read_text())
    assert (config["time_step_limit"], config["note"]) == ([0, math.inf], 'an "Infinity", \\" NaN')
    assert "auto_map" not in config
    [ours] = samestep.Model(export, "float32").logprobs([IDS])
    assert (torch.tensor(ours) - oracle_logprobs(load_oracle(export), IDS)).abs().max() < 1e-4


def test_fault_resume_with_every_router_feature_gives_the_same_bytes(folder, new_workspace):
    features = [
        "policy.moe_router_bias_update_rate=1e-3",
        "policy.moe_router_load_balancing_type=aux_loss",
        "policy.moe_aux_loss_coeff=0.01",
        "policy.router_replay.enabled=true",
        "policy.train_global_batch_size=8",
    ]
    straight, resumed = new_workspace(folder), new_workspace(folder)
    run = straight.train(*features)
    resumed.train(*features, "grpo.max_num_steps=1")
    resumed.train(*features)
    assert resumed.state_bytes() == straight.state_bytes()
    assert series(run.metrics, "train/max_logprob_gap") == [0] * 3
    with pytest.raises(samestep.InputError, match=r"bias_update_rate: was 0\.001"):
        resumed.train(*features[1:], "grpo.max_num_steps=4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time_step_limit": [0.001, math.inf]}, "time_step_limit must be"),
        ({"time_step_limit": "none"}, "time_step_limit must be"),
        ({"n_group": 4}, "n_group must divide"),
        ({"n_groups": 4}, "n_groups must divide"),
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layers_block_type": ["gru"]}, 'has "gru"'),
        ({"layers_block_type": None, "hybrid_override_pattern": "MX"}, "may hold only"),
        ({"ssm_state_size": 21}, "in_proj.weight has shape"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(samestep.InputError, match=message):
        samestep.Model(folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.megatron_cfg.mtp_num_layers=1", "mtp_num_layers.*multi-token prediction"),
        ("policy.megatron_cfg.moe_router_enable_expert_bias=false", "routes with a bias"),
        ("policy.moe_router_load_balancing_type=aux_loss", "needs policy.moe_aux_loss_coeff"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(folder, new_workspace, override, message):
    with pytest.raises(samestep.InputError, match=message):
        new_workspace(folder).train(MEGATRON, override)


def test_a_bias_rate_is_harmless_to_a_model_without_a_bias(new_workspace, models, capfd):
    work = new_workspace(models("qwen3_moe"))
    work.train(MEGATRON, "grpo.max_num_steps=1")
    nulls = "router_replay.enabled", "megatron_cfg.moe_router_load_balancing_type"
    work.train(MEGATRON, "grpo.max_num_steps=2", *(f"policy.{key}=null" for key in nulls))
    run = work.train(MEGATRON, "policy.megatron_cfg.moe_router_bias_update_rate=1e-3")
    assert len(run.metrics) == 3
    assert "this model has no expert bias" in capfd.readouterr().err
