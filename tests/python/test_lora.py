"""LoRA, against PEFT on transformers' models."""

import json
import shutil
from unittest import mock

import plain_grpo
import pytest
import torch
from peft import PeftModel
from rank_pool import with_logprobs
from safetensors.torch import load_file, save_file
from test_deployments import apart, lagging
from test_gradients import EXACT, STOP_EARLY
from test_layouts import (  # noqa: F401 (fixtures)
    FP32,
    HYBRID,
    compare,
    layout,
    one_rank,
)
from tiny_models import FAMILIES, load_oracle, oracle_logprobs
from workspace import series

import samestep
from samestep._commands.main import main
from samestep._recipe import load
from samestep._run.reporter import Reporter

L = "policy.dtensor_cfg.lora_cfg"
LORA = f"{L}.enabled=true", f"{L}.dim=5", f"{L}.alpha=7"
EVERY_STEP = "checkpointing.save_period=1", "checkpointing.keep_top_k=null"
PEFT = "policy.megatron_cfg.peft"
MEGATRON = "policy.megatron_cfg.enabled=true", f"{PEFT}.enabled=true"


def train(work, *overrides):
    describe = with_logprobs(Reporter._describe_sample)
    with mock.patch.object(Reporter, "_describe_sample", describe):
        return work.train(*LORA, *EVERY_STEP, *overrides)


def with_adapter(work, step, **options):
    """Loaded as a user would. A tensor that PEFT leaves out or lacks shows in the comparison."""
    folder = work.checkpoints / f"step_{step}/adapter"
    model = PeftModel.from_pretrained(load_oracle(work.model), folder, **options)
    names = {
        name.replace(".default", "") for name, _ in model.named_parameters() if "lora_" in name
    }
    assert names == load_file(folder / "adapter_model.safetensors").keys()
    return model


def merged(work, step):
    folder = work.folder / f"merged_{step}"
    assert main(["export", str(work.checkpoints / f"step_{step}"), str(folder)]) == 0
    return folder


def groups_of(work, step):
    return [group for group in work.log("rollouts.jsonl") if group["step"] == step]


def errors(model, groups):
    """Between a model's logprobs and those that the sampler reported."""
    found = []
    for group in groups:
        for sample in group["samples"]:
            theirs = oracle_logprobs(model, group["prompt_ids"] + sample["token_ids"])
            ours = torch.tensor(sample["logprobs"])
            found.append((theirs[-len(ours) :] - ours).abs())
    return torch.cat(found)


def largest_error(model, groups):
    return errors(model, groups).max()


def assert_exports_give_our_logprobs(work, step):
    groups = groups_of(work, step + 1)[:2]
    assert largest_error(load_oracle(work.model), groups) > 0.02
    assert largest_error(with_adapter(work, step), groups) < 1e-4
    assert largest_error(load_oracle(work.checkpoints / f"step_{step}/model"), groups) < 1e-4
    assert largest_error(load_oracle(merged(work, step)), groups) < 1e-4
    ours = samestep.Model(work.checkpoints / f"step_{step}", "float32")
    for group in groups:
        sample = group["samples"][0]
        [logprobs] = ours.logprobs([group["prompt_ids"] + sample["token_ids"]])
        assert logprobs[-len(sample["logprobs"]) :] == pytest.approx(sample["logprobs"], abs=1e-4)


def adapted(work):
    return sorted(name.removesuffix(".lora_A.weight") for name in work.state() if "lora_A" in name)


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_gives_our_logprobs_and_gradient(new_workspace, models, family):
    """The second step is the first in which both factors have a gradient."""
    work = new_workspace(models(family))
    settings = (
        "policy.lr=0.01",
        "policy.adam_betas=[0,0.9]",
        "loss_fn.reference_policy_kl_penalty=0.3",
    )
    split = "policy.sequence_packing.train_mb_tokens=64"
    run = train(work, *EXACT, STOP_EARLY, *settings, split, "grpo.max_num_steps=2")
    assert series(run.metrics, "train/max_logprob_gap") == [0, 0]
    assert_exports_give_our_logprobs(work, 1)

    policy = with_adapter(work, 1, is_trainable=True)
    options = plain_grpo.Options(beta=0.3)
    _, optimizer, [wanted] = plain_grpo.train(work.model, [groups_of(work, 2)], options, policy)
    for name in ("train/loss", "train/grad_norm"):
        assert run.metrics[1][name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-5)
    ours = work.state("exp_avg")  # With no momentum, the raw gradient.
    assert len(optimizer.state) == len(ours)
    for name, parameter in policy.named_parameters():
        if parameter.requires_grad:
            gradient = as_in_peft(ours, name)
            assert (gradient - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def as_in_peft(state, name):
    module, factor = (
        name.removeprefix("base_model.model.").removesuffix(".default.weight").rsplit(".", 1)
    )
    if module.endswith(".experts"):
        module += ".down_proj"
    elif module.endswith(".base_layer"):
        stem = module.removesuffix("base_layer")
        module = stem + (
            "gate_up_proj" if f"{stem}gate_up_proj.{factor}.weight" in state else "up_proj"
        )
    values = state[f"{module}.{factor}.weight"]
    if values.dim() == 2:
        return values
    return values.flatten(0, 1) if factor == "lora_A" else values.permute(1, 2, 0).flatten(1)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "nemotron_super_moe_stacked"])
def test_in_bf16_the_gap_is_zero_and_the_reference_is_the_base(new_workspace, models, family):
    run = train(new_workspace(models(family)), "policy.generation.top_p=0.9")
    assert series(run.metrics, "train/max_logprob_gap") == [0, 0, 0]
    first, *later = series(run.metrics, "train/kl_penalty")
    assert first == 0
    assert min(later) > 0


def test_it_learns_with_a_fraction_of_the_state(new_workspace):
    groups = "grpo.num_generations_per_prompt=64"  # With a few samples, some seeds stall.
    run = new_workspace().train(*LORA, groups, "policy.lr=0.02", "grpo.max_num_steps=25")
    rewards = series(run.metrics, "train/reward")
    assert rewards[0] < 0.5
    assert rewards[-1] > 0.8
    full = new_workspace().train("grpo.max_num_steps=1")
    assert (
        run.metrics[0]["memory/model_state_bytes"]
        < 0.3 * full.metrics[0]["memory/model_state_bytes"]
    )


TARGETS = {
    "some of a fused product": (
        "llama_biases",
        "[q_proj,v_proj,'layers.1.*.up_proj']",
        "['layers.0.*.q_proj']",
        ["0.self_attn.v_proj", "1.mlp.up_proj", "1.self_attn.q_proj", "1.self_attn.v_proj"],
    ),
    "the experts' first product": (
        "granite_moe",
        "[linear_fc1]",
        "['*.0.*']",
        ["1.block_sparse_moe.experts.gate_up_proj"],
    ),
    "their second": (
        "qwen3_moe",
        "['layers.0.*.down_proj','layers.0.*.linear_proj']",
        "[]",
        ["0.mlp.experts.down_proj", "0.self_attn.o_proj"],
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_targets_choose_the_modules(new_workspace, models, name):
    family, targets, excluded, expected = TARGETS[name]
    work = new_workspace(models(family))
    chosen = f"{L}.target_modules={targets}", f"{L}.exclude_modules={excluded}"
    train(work, FP32, "policy.lr=0.03", "grpo.max_num_steps=2", *chosen)
    assert adapted(work) == [f"model.layers.{each}" for each in expected]
    assert_exports_give_our_logprobs(work, 1)


def test_mambas_output_is_adapted_only_by_name(new_workspace, models):
    work = new_workspace(models("nemotron_dense"))
    train(work, FP32, "policy.lr=0.03", "grpo.max_num_steps=2", f"{L}.target_modules=[out_proj]")
    assert adapted(work) == [f"model.layers.{layer}.mixer.out_proj" for layer in (0, 3)]
    assert largest_error(load_oracle(work.model), groups_of(work, 2)) > 0.02
    assert largest_error(load_oracle(merged(work, 1)), groups_of(work, 2)) < 1e-4


@pytest.mark.parametrize(
    ("setting", "initialise"),
    [
        (f"{L}.lora_A_init=xavier", torch.nn.init.xavier_normal_),
        (f"{L}.lora_A_init=uniform", lambda a: torch.nn.init.kaiming_uniform_(a, 5**0.5)),
    ],
)
def test_first_values_are_distributed_as_torchs(work, setting, initialise):
    train(work, setting, f"{L}.dim=64", "policy.lr=0", "grpo.max_num_steps=1")
    state = work.state()
    assert not any(values.any() for name, values in state.items() if "lora_B" in name)
    a, other = (state[f"model.layers.{layer}.mlp.down_proj.lora_A.weight"] for layer in (0, 1))
    assert not a.equal(other)
    torch.manual_seed(0)
    levels = torch.linspace(0.02, 0.98, 9)
    wanted = initialise(torch.empty_like(a)).quantile(levels)
    assert (a.quantile(levels) - wanted).abs().max() < 0.05 * wanted[-1]


LAYOUTS = {
    "data and pipeline": ("llama", 4, layout(pipeline=2), True),
    "experts": ("nemotron_super_moe_stacked", 3, (*layout(expert=3), *HYBRID), True),
    "resharded": ("qwen3_moe", 2, layout("policy.generation", expert=2), True),
    "apart": ("granite_moe", 3, apart(1), True),
    "copied key-value heads": ("qwen3", 4, layout(tensor=4), False),
    "split experts": ("granite_moe", 4, layout(tensor=2, expert=2, expert_tensor=2), False),
    "mamba's tensor ranks": ("nemotron_nano_moe", 2, layout(tensor=2), False),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_one_ranks_gradient_and_exports(compare, models, name):  # noqa: F811
    family, ranks, placement, exact = LAYOUTS[name]
    # A large epsilon keeps the first step from blowing rounding up.
    settings = *LORA, FP32, "grpo.max_num_steps=2", "policy.lr=0.1", "policy.adam_eps=1.0"
    metrics = compare(models(family), ranks, placement, settings, exact)
    assert series(metrics, "train/max_logprob_gap") == [0, 0]


def test_ranks_export_what_they_trained(pool, new_workspace, models):
    work = new_workspace(models("qwen3_moe"))
    settings = *LORA, *EVERY_STEP, FP32, "policy.lr=0.01", "grpo.max_num_steps=2"
    pool.train(work, 4, *settings, *layout(tensor=2, expert=2, pipeline=2))
    assert_exports_give_our_logprobs(work, 1)


def test_a_lagging_sampler_has_the_adapters_of_its_version(pool, work):
    pool.train(work, 2, *LORA, *EVERY_STEP, FP32, "policy.lr=0.01", *lagging(1), *apart(1))
    for group in groups_of(work, 3):
        [version] = {sample["weight_version"] for sample in group["samples"]}
        assert largest_error(with_adapter(work, version), [group]) < 1e-4


def test_adapters_join_8_bit_weights(new_workspace, models):
    work = new_workspace(models("qwen3_moe"))
    eight_bits = "policy.generation.quantisation.format=mxfp8"
    correction = "loss_fn.use_importance_sampling_correction=true"
    run = train(work, eight_bits, correction, "policy.lr=0.1", "grpo.max_num_steps=2")
    assert run.metrics[0]["train/max_logprob_gap"] > 0
    groups = groups_of(work, 2)
    noise = errors(with_adapter(work, 1), groups).median()
    assert noise < errors(load_oracle(work.model), groups).median() / 3


def test_a_resumed_run_ends_on_the_same_bytes(new_workspace, models):
    whole, parts = (new_workspace(models("granite_moe")) for _ in range(2))
    whole.train(*LORA, "grpo.max_num_steps=4")
    parts.train(*LORA, "grpo.max_num_steps=2")
    parts.train(*LORA, "grpo.max_num_steps=4", "policy.activation_checkpointing=true")
    assert parts.state_bytes() == whole.state_bytes()
    assert "adapter_model.safetensors" in whole.state_bytes()
    assert all(".lora_" in name for name in whole.state())


@pytest.mark.parametrize("change", [f"{L}.dim=4", f"{L}.enabled=false"])
def test_its_settings_cannot_change_within_a_run(work, change):
    work.train(*LORA, "grpo.max_num_steps=1")
    before = work.checkpoint_bytes()
    with pytest.raises(
        samestep.InputError, match=r"(?s)lora\.dim: was 5.*samestep export .*step_1"
    ):
        work.train(*LORA, change, "checkpointing.allow_changes=true")
    assert work.checkpoint_bytes() == before


def test_the_merged_model_keeps_what_is_not_adapted(new_workspace, models, tmp_path):
    folder = shutil.copytree(models("nemotron_nano_moe"), tmp_path / "model")
    base = load_file(folder / "model.safetensors") | {"mtp.extra": torch.arange(3.0)}
    save_file(base, folder / "model.safetensors")
    work = new_workspace(folder)
    run = work.train(*LORA, FP32, f"{L}.target_modules=[k_proj]", "grpo.max_num_steps=1")
    weights = load_file(merged(work, 1) / "model.safetensors")
    assert weights.keys() == base.keys()
    changed = [name for name in base if not weights[name].equal(base[name])]
    assert changed == ["backbone.layers.3.mixer.k_proj.weight"]
    config = json.loads((run.checkpoint / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(folder)


def test_both_trainers_keys_say_the_same(work):
    def settings(*overrides):
        return load(work.recipe, overrides).engine["policy"]["lora"]

    ours = settings(*LORA, f"{L}.lora_A_init=uniform", f"{L}.exclude_modules=[o_proj]")
    megatrons = f"{PEFT}.dim=5", f"{PEFT}.alpha=7", f"{PEFT}.lora_A_init_method=kaiming"
    assert ours == settings(*MEGATRON, *megatrons, f"{PEFT}.exclude_modules=[o_proj]")
    assert settings(*MEGATRON, *LORA)["dim"] == 8
    assert settings(f"{PEFT}.enabled=true") is None
    everything = settings(*LORA, f"{L}.match_all_linear=true", f"{L}.target_modules=[q_proj]")
    assert everything["target_modules"] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*LORA, f"{L}.dropout=0.1"), "dropout: would make sampler and trainer disagree"),
        ((*MEGATRON, f"{PEFT}.dropout=0.1"), "peft.dropout: would make"),
        ((*MEGATRON, f"{PEFT}.lora_B_init_method=xavier"), "lora_B_init_method: must be zero"),
        ((*LORA, f"{L}.target_module=[q_proj]"), "did you mean .*target_modules"),
        ((*LORA, "policy.moe_router_bias_update_rate=0.1"), "would change the base model"),
        ((*LORA, f"{L}.target_modules=[q_proj,lm_head]"), '"lm_head", which matches no.* v_proj'),
        ((*LORA, f"{L}.exclude_modules=['*']"), "leaves no module"),
    ],
)
def test_refusals(work, overrides, message):
    with pytest.raises(samestep.InputError, match=message):
        work.train(*overrides)
    assert not work.saved_steps()
