"""What NeMo RL's wider recipes ask for: read, ignored with a reason, or refused by name."""

import re

import pytest
import test_recipe
from test_recipe import MEGATRON, VALIDATED, G, M, assert_loads_again
from test_recipe_agents import GYM
from test_recipe_layouts import VLLM, refused

from samestep._errors import InputError
from samestep._recipe import load

FUSED_ADAM = "policy.optimizer.name=transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"
FREEZE = "policy.dtensor_cfg.automodel_kwargs.freeze_config"
MXFP8 = f"{VLLM}.precision=fp8 {VLLM}.is_mx=true"
PATTERNS = f"{VLLM}.quantization_ignore_patterns"

recipe = test_recipe.recipe  # The fixture.


@pytest.mark.parametrize(
    ("section", "name"),
    [
        ("ppo", "PPO"),
        ("value", "PPO"),
        ("rm", "reward model"),
        ("teachers", "distillation"),
    ],
)
def test_another_algorithm_is_named_whatever_else_its_recipe_holds(recipe, tmp_path, section, name):
    path = tmp_path / "other.yaml"
    path.write_text(f"{section}: {{steps: 3}}\ndata: [odd]\npolicy: {{lr: '${{nowhere}}'}}\n")
    with pytest.raises(InputError, match=rf"\A\S+other.yaml:1: {section}: needs .*{name}.*\Z"):
        load(path)
    assert recipe(f"{section}=null").engine == recipe().engine


@pytest.mark.parametrize(
    ("overrides", "feature"),
    [
        ("policy.is_vlm=true", "vision"),
        ("data.default.processor=vlm_hf_data_processor", "vision"),
        ("data.train.download_dir=pictures data.train.dataset_name=refcoco", "vision"),
        ("data.train.dataset_name=HelpSteer3", "the dataset HelpSteer3"),
        ("data.default.dataset_name=squad", "the dataset squad"),
        ("data.train.processor=chess", "the data processor chess"),
        ("env.code.num_workers=2 data.train.env_name=code", "the environment code"),
        ("data.dataset_name=DeepScaler", "old layout"),
        (f"{G}.bad_words=[x]", "banned words"),
        (f"{G}.nvfp4_pertoken_rollout.enabled=true", "quantisation"),
        (f"{G}.backend=trtllm {G}.trtllm_cfg.precision=fp8", "quantisation"),
        (f"{G}.backend=sglang {G}.sglang_cfg.quantization.scheme=mxfp8", "quantisation"),
        (f"{FREEZE}.freeze_language_model=true", "a frozen language model"),
        (f"{FUSED_ADAM} policy.optimizer.kwargs.adam_w_mode=false", "AdamW"),
        ("policy.pretrained_checkpoint={path:iter_1}", "a Megatron checkpoint"),
        ("token_capture.min_valid_fraction_per_group=0.5", "partly failed groups"),
        (f"{GYM} policy.router_replay.enabled=true", "router replay with NeMo Gym"),
        (f"{MXFP8} {PATTERNS}=[layers.*.experts.*.up_proj]", "a wildcard inside a name"),
    ],
)
def test_a_missing_feature_is_named_at_its_key(recipe, overrides, feature):
    key = re.escape(overrides.split()[-1].partition("=")[0])
    with pytest.raises(InputError, match=rf": {key}: .* needs .*{feature}.* does not support; "):
        recipe(overrides)


@pytest.mark.parametrize(
    ("base", "override", "reason"),
    [
        ("", "policy.optimizer.kwargs.exp_avg_dtype=torch.bfloat16", "always FP32"),
        ("", f"{FREEZE}.freeze_vision_tower=true", "only text"),
        (MEGATRON, f"{M}.freeze_config.freeze_vision_model=true", "only text"),
        (MEGATRON, f"{M}.cp_normalize=true", "no effect in NeMo RL"),
        ("", f"{VLLM}.enable_expert_parallel=true", "another generation backend"),
        ("", f"{G}.trtllm_cfg.precision=fp8", "backend is not trtllm"),
        ("", f"{PATTERNS}=[lm_head]", "not quantised"),
        ("", "policy.quant_calib_size=16", "switched off"),
        ("", "data.filter_overlong_prompts=true", "always skipped"),
        (GYM, "token_capture.enabled=true", "ids that were sampled"),
        ("", "rollout_checkpointing.keep_latest_k=2", "samples again"),
    ],
)
def test_a_key_without_effect_has_its_reason(recipe, tmp_path, base, override, reason):
    loaded, plain = recipe(f"{base} {override}"), recipe(base)
    assert reason in loaded.ignored[override.partition("=")[0]]
    assert (loaded.engine, loaded.identity) == (plain.engine, plain.identity)
    assert_loads_again(loaded, tmp_path)


def test_transformer_engines_adam_is_adamw(recipe):
    fused, plain = recipe(f"{FUSED_ADAM} policy.lr=1e-4"), recipe("policy.lr=1e-4")
    assert (fused.engine, fused.identity) == (plain.engine, plain.identity)


def test_a_negative_period_never_validates(recipe):
    assert recipe(f"{VALIDATED} grpo.val_period=-1").engine["grpo"]["val_period"] == 0


def test_an_unset_variable_is_named(recipe, monkeypatch):
    monkeypatch.delenv("SAMESTEP_TEST_UNSET", raising=False)
    with refused("log_dir: reads the environment variable SAMESTEP_TEST_UNSET, which is not set"):
        recipe("logger.log_dir=${oc.env:SAMESTEP_TEST_UNSET}")


TENSORS = [
    "model.layers.1.self_attn.q_proj.weight",
    "model.layers.1.mlp.gate.weight",
    "model.layers.1.mlp.gate_proj.weight",
    "model.layers.11.mlp.up_proj.weight",
    "backbone.layers.1.mixer.k_proj.weight",
    "backbone.layers.2.mixer.up_proj.weight",
    "backbone.layers.2.mixer.experts.0.up_proj.weight",
]


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("model.layers.*.self_attn.*", [0]),
        ("model.layers.*.mlp.gate", [1]),
        ("model.layers.1.*", [0, 1, 2, 4]),
        ("model.layers.*.mixer.qkv_proj", [4]),
        ("model.layers.*.mixer.up_proj", [5]),
        ("*.mlp.gate_up_proj", [2, 3]),
        ("experts", [6]),
    ],
)
def test_vllms_patterns_keep_the_matrices_that_they_name(recipe, tmp_path, pattern, kept):
    loaded = recipe(f"{MXFP8} {PATTERNS}=['{pattern}']")
    fragments = loaded.engine["policy"]["generation"]["quantisation"]["keep_bf16"]
    assert [i for i, name in enumerate(TENSORS) if any(x in name for x in fragments)] == kept
    assert loaded.identity != recipe(MXFP8).identity
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("neutral", "backends"),
    [
        ("policy.lora.rank=4", "dim:4"),
        ("policy.lora={rank:4,alpha:6,targets:q_proj}", "dim:4,alpha:6,target_modules:[q_proj]"),
        ("policy.lora={enabled:true,targets:all-linear}", "match_all_linear:true"),
        (
            "policy.lora={rank:4,targets:[v_proj]} policy.dtensor_cfg.lora_cfg="
            "{enabled:true,dim:2,alpha:6,match_all_linear:true,lora_A_init:kaiming}",
            "dim:4,alpha:6,target_modules:[v_proj],lora_A_init:kaiming",
        ),
    ],
)
def test_policy_lora_says_what_lora_cfg_does_and_wins(recipe, tmp_path, neutral, backends):
    ours = recipe(neutral)
    theirs = recipe(f"policy.dtensor_cfg.lora_cfg={{enabled:true,{backends}}}")
    assert ours.identity == theirs.identity and "lora.dim" in ours.identity
    assert_loads_again(ours, tmp_path)


def test_policy_lora_is_on_only_with_a_rank_or_its_switch(recipe):
    inherited = "policy.dtensor_cfg.lora_cfg.enabled=true policy.lora={rank:4,alpha:2}"
    assert recipe(inherited, keywords={"lora": False}).engine["policy"]["lora"] is None
    with pytest.raises(InputError, match=r"policy\.lora\.alpha: needs policy\.lora\.rank"):
        recipe("policy.lora.alpha=2")
