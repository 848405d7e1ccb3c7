"""8-bit checkpoints, against transformers' model with its products quantised in plain PyTorch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, load_oracle, oracle_logprobs, write_model
from workspace import series

import samestep

IDS = list(range(3, 250, 2))
CONFIGS = {
    "fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "mxfp8": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
}
# Several blocks, the last of them partial. Keys and values are narrower than one.
SIZES = {"hidden_size": 160, "moe_intermediate_size": 136, "num_hidden_layers": 1}


def quantise(matrix, kind, rows=None):
    """Codes, stored scales and real values."""
    height, width = CONFIGS[kind]["weight_block_size"]
    height = rows or height
    peaks = torch.nn.functional.max_pool2d(
        matrix.abs().reshape(-1, 1, *matrix.shape[-2:]), (height, width), ceil_mode=True
    )
    peaks = peaks.reshape(*matrix.shape[:-2], *peaks.shape[-2:])
    scales = peaks.clamp(min=1e-10) / 448 if kind == "fp8" else (peaks / 448).log2().ceil().exp2()
    each = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
    each = each[..., : matrix.shape[-2], : matrix.shape[-1]]
    codes = (matrix / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = scales if kind == "fp8" else scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return codes, stored, codes.float() * each


def write_pair(folder, kind, family="qwen3_moe", only="_proj"):
    """An 8-bit checkpoint as they are published, and an FP32 one with its real values."""
    wide = write_model(folder / "wide", family, torch.bfloat16, **SIZES)
    narrow = shutil.copytree(wide, folder / "narrow")
    real = load_file(wide / "model.safetensors")
    stored = dict(real)
    for name in filter(lambda name: only in name and real[name].dim() > 1, stored.copy()):
        stored[name], stored[f"{name}_scale_inv"], real[name] = quantise(real[name].float(), kind)
    save_file(real, wide / "model.safetensors")
    save_file(stored, narrow / "model.safetensors")
    edit_json(narrow / "config.json", quantization_config=CONFIGS[kind])
    return narrow, wide


def ours(folder, precision):
    return torch.tensor(samestep.Model(folder, precision).logprobs([IDS])[0])


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_moe_stacked", "nemotron_nano_moe"])
def test_float32_widens_and_bfloat16_samples_with_no_gap(tmp_path, kind, family):
    narrow, wide = write_pair(tmp_path, kind, family)
    exact = oracle_logprobs(load_oracle(wide), IDS)
    assert (ours(narrow, "float32") - exact).abs().max() < 1e-4
    # Quantised activations cost more than BF16 ones, which shows that the weights stayed 8-bit.
    errors = [(ours(folder, "bfloat16") - exact).abs().mean() for folder in (wide, narrow)]
    assert 2 * errors[0] < errors[1] < 0.15 * exact.std()

    model = samestep.Model(narrow)
    [samples] = model.generate([IDS], n=3, max_new_tokens=20)
    rescored = model.logprobs([IDS + sample.token_ids for sample in samples])
    assert [row[len(IDS) - 1 :] for row in rescored] == [sample.logprobs for sample in samples]


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_products_are_those_of_the_formats_definition(tmp_path, kind):
    """Attention is silenced, as a last-bit difference before a quantiser can move a whole step."""
    narrow, wide = write_pair(tmp_path, kind, "qwen3", only="mlp")
    for folder in (narrow, wide):
        tensors = load_file(folder / "model.safetensors")
        tensors["model.layers.0.self_attn.o_proj.weight"].zero_()
        save_file(tensors, folder / "model.safetensors")
    oracle = load_oracle(wide)
    oracle.lm_head.register_forward_pre_hook(lambda _, x: x[0].bfloat16().float())
    plain = oracle_logprobs(oracle, IDS)
    for name, module in oracle.named_modules():
        if "mlp." in name and name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x: quantise(x[0], kind, rows=1)[2])
    expected = oracle_logprobs(oracle, IDS)
    assert (ours(narrow, "bfloat16") - expected).abs().quantile(0.9) < 1e-4
    assert (plain - expected).abs().median() > 1e-2


def test_scales_may_be_bfloat16_and_a_fused_matrix_partly_quantised(tmp_path):
    narrow, wide = write_pair(tmp_path, "fp8", only="k_proj")
    stored, real = (load_file(folder / "model.safetensors") for folder in (narrow, wide))
    name = "model.layers.0.self_attn.k_proj.weight"
    scales = stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].bfloat16()
    real[name] = stored[name].float() * scales.float().repeat_interleave(128, 1)[:, :160]
    save_file(stored, narrow / "model.safetensors")
    save_file(real, wide / "model.safetensors")
    assert ours(narrow, "bfloat16").equal(ours(wide, "bfloat16"))


def test_training_widens_and_exports_a_plain_model(tmp_path, new_workspace):
    narrow, wide = (new_workspace(folder) for folder in write_pair(tmp_path, "fp8"))
    run = narrow.train()
    wide.train()
    assert narrow.state_bytes() == wide.state_bytes()
    assert series(run.metrics, "train/max_logprob_gap") == [0] * 3
    assert run.metrics[0]["train/kl_penalty"] == 0
    export = run.checkpoint / "model"
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    assert load_oracle(export, "auto").dtype == torch.bfloat16


DOWN = "model.layers.0.mlp.experts.2.down_proj.weight"
SCALES = f"{DOWN}_scale_inv"


@pytest.mark.parametrize(
    ("damage", "config", "message"),
    [
        (lambda t: t.pop(SCALES), {}, f"{SCALES} is missing"),
        (lambda t: t.update({SCALES: torch.ones(2)}), {}, f"{SCALES} has shape"),
        (lambda t: t.update({SCALES: torch.ones(2, 2).long()}), {}, f"{SCALES} is I64"),
        (lambda t: t[SCALES][1].fill_(torch.inf), {}, f"{SCALES} holds NaN or infinity"),
        (lambda t: t[DOWN].view(torch.uint8)[7, 9].fill_(255), {}, f"{DOWN} holds NaN"),
        (lambda t: t.update({DOWN: t[DOWN].float()}), {}, f"{SCALES} has no place"),
        (len, {"weight_block_size": None}, "weight_block_size must be"),
        (len, {"activation_scheme": "static"}, "activation_scheme"),
        (len, {"quant_method": "modelopt"}, "quant_method"),
        (len, None, "is F8_E4M3.*quantization_config"),
    ],
)
def test_damage_is_named(tmp_path, damage, config, message):
    narrow, _ = write_pair(tmp_path, "fp8")
    tensors = load_file(narrow / "model.safetensors")
    damage(tensors)
    save_file(tensors, narrow / "model.safetensors")
    declared = None if config is None else CONFIGS["fp8"] | config
    edit_json(narrow / "config.json", quantization_config=declared)
    for precision in ("bfloat16", "float32"):
        with pytest.raises(samestep.InputError, match=message):
            samestep.Model(narrow, precision)
