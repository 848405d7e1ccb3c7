"""What a recipe's keys mean: defaults, translation, and what is ignored or refused."""

import json
import re
from pathlib import Path

import pytest
import yaml

from samestep._errors import InputError
from samestep._recipe import load

MINIMAL = """\
policy:
  model_name: tiny
data:
  train: {data_path: questions.jsonl}
"""
MEGATRON = "policy.megatron_cfg.enabled=true"
LORA = "policy.dtensor_cfg.lora_cfg"
BALANCED = "policy.megatron_cfg.moe_router_load_balancing_type=seq_aux_loss"
VALIDATED = "data.validation.data_path=held_out.jsonl"
TRUNCATION = "loss_fn.truncated_importance_sampling"
CORRECTED = "loss_fn.use_importance_sampling_correction=true"
UNCORRECTED = "loss_fn.use_importance_sampling_correction=false"
GSPO = "loss_fn.sequence_level_importance_ratios=true loss_fn.token_level_loss=false"


@pytest.fixture
def recipe(tmp_path):
    """Loads the minimal recipe with overrides, which spaces separate."""
    path = tmp_path / "sums.yaml"
    path.write_text(MINIMAL)
    return lambda overrides="", **options: load(path, overrides.split(), **options)


def assert_loads_again(first, folder, **options):
    saved = folder / "saved.yaml"
    saved.write_text(yaml.safe_dump(first.resolved))
    second = load(saved, **options)
    for part in ("engine", "identity", "ignored", "data", "env", "tokenizer", "resolved"):
        assert getattr(second, part) == getattr(first, part), part
    assert (second.cluster, second.notices) == (first.cluster, first.notices)
    assert (second.server, second.data_plane) == (first.server, first.data_plane)


def constant(value, start=0):
    return {"start": start, "shape": "constant", "from": value, "to": value, "steps": 1}


def test_the_defaults_are_nemos(recipe):
    loaded = recipe(VALIDATED)
    assert (loaded.name, loaded.model_name) == ("sums", "tiny")
    assert list(loaded.ignored) == []
    assert json.loads(json.dumps(loaded.engine, allow_nan=False)) == yaml.safe_load("""
    objective: grpo
    teacher: null
    dpo: {val_batches: 8, val_global_batch_size: 32, reference_policy_kl_penalty: 0.05,
      preference_average_log_probs: false, preference_loss_weight: 1, sft_loss_weight: 0,
      sft_average_log_probs: false}
    distillation: {topk_logits_k: 64}
    grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16, max_num_epochs: 1,
      passes_per_rollout: 1,
      max_num_steps: 1000000, seed: 42, overlong_filtering: false,
      seq_logprob_error_threshold: null, advantage_clip_low: null, advantage_clip_high: null,
      use_dynamic_sampling: false, dynamic_sampling_max_gen_batches: 10, batch_multiplier: 1.0,
      val_period: 10, val_start_at: -1, val_at_start: false, val_at_end: false,
      max_val_samples: 256, val_num_generations_per_prompt: 1,
      stop_at_validation_metric: null, stop_at_validation_threshold: null, max_rollout_turns: 1,
      invalid_tool_call_advantage: null, malformed_thinking_advantage: null,
      async_grpo: {max_trajectory_age_steps: 0, in_flight_weight_updates: false,
        recompute_kv_cache_after_weight_updates: false},
      adv_estimator: {name: grpo, normalize_rewards: true, use_leave_one_out_baseline: true,
        minus_baseline: true, reward_weights: null},
      reward_shaping: {enabled: false, overlong_buffer_length: 128, overlong_buffer_penalty: 1,
        max_response_length: 512, stop_properly_penalty_coef: null},
      reward_scaling: {enabled: false, source_min: 0, source_max: 1, target_min: 0, target_max: 1}}
    loss_fn: {reference_policy_kl_penalty: 0.01, reference_policy_kl_type: k3,
      constant_length: null, entropy_bonus: 0,
      kl_input_clamp_value: 20, kl_output_clamp_value: 10, ratio_clip_min: 0.2,
      ratio_clip_max: 0.2, ratio_clip_c: null, token_level_loss: true,
      use_importance_sampling_correction: false, truncated_importance_sampling_type: null,
      truncated_importance_sampling_ratio: null, truncated_importance_sampling_ratio_min: null,
      use_on_policy_kl_approximation: false, sequence_level_importance_ratios: false,
      force_on_policy_ratio: false, use_kl_in_reward: false, use_cispo: false,
      disable_ppo_ratio: false, kl_type: mixed, mixed_kl_weight: 0.5, zero_outside_topk: false}
    checkpointing: {enabled: true, checkpoint_dir: results/sums, metric_name: validation/accuracy,
      higher_is_better: true, keep_top_k: 3, save_period: 10, save_optimizer: true,
      must_save_by_seconds: null, allow_changes: false}
    data: {shuffle: true, max_unscored_fraction: 0.2}
    logger: {rollout_groups_per_step: 8}
    policy: {precision: bfloat16, hf_config_overrides: {}, max_total_sequence_length: 512,
      lora: null, train_global_batch_size: 512, train_mb_tokens: 2048, logprob_mb_tokens: 2048,
      logprob_chunk_size: null, activation_checkpointing: false, max_grad_norm: 1.0,
      freeze_moe_router: false, moe_router_load_balancing_type: none, moe_aux_loss_coeff: null,
      moe_router_bias_update_rate: 0.0, moe_router_enable_expert_bias: null, router_replay: false,
      adamw: {beta1: 0.9, beta2: 0.999, eps: 1.0e-8, decay_vectors: true},
      lr_schedule: [{start: 0, shape: linear, from: 5.000000000000001e-7, to: 5.0e-6, steps: 50},
        {start: 50, shape: constant, from: 5.0e-6, to: 5.0e-6, steps: 1}],
      weight_decay_schedule: [{start: 0, shape: constant, from: 0.01, to: 0.01, steps: 1}],
      generation: {max_new_tokens: 512, temperature: 1, top_p: 1, top_k: null, val_temperature: 1,
        val_top_p: 1, val_top_k: null, stop_token_ids: null, stop_strings: null, ignore_eos: false,
        page_tokens: 64, cache_tokens: null, max_batch_tokens: 2048, max_batch_sequences: 256,
        quantisation: {format: null, keep_bf16: [], first_layers_in_bf16: 0,
          last_layers_in_bf16: 0}}}
    parallel: {dispatcher: alltoall, dispatcher_is_open: false, chunk_tokens: null,
      offload: null, defer_grad_sync: false,
      trainer: &alone {tensor: 1, pipeline: 1, expert: 1, expert_tensor: 1, ranks_per_domain: 1,
        first_stage_layers: null, last_stage_layers: null, context: 1, sequence_parallel: false,
        shard_weights: false, domain_ranks: 1},
      sampler: *alone, sampler_ranks: 0}
    """)
    assert loaded.cluster == {
        "device": "auto",
        "gpus_per_node": 1,
        "num_nodes": 1,
        "timeout_s": 120,
        "memory_per_rank_gib": None,
        "check_memory": True,
    }
    assert loaded.notices == []
    assert loaded.logger == {
        "log_dir": "logs",
        "tensorboard_enabled": True,
        "rollout_groups_per_step": 8,
        "wandb_enabled": False,
        "wandb": dict.fromkeys(
            ("project", "name", "entity", "group", "job_type", "tags", "notes", "id", "mode")
        ),
    }


G, M = "policy.generation", "policy.megatron_cfg"


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("grpo.num_prompts_per_step=3", "policy.train_global_batch_size", 48),
        ("grpo.max_num_steps=1e3", "grpo.max_num_steps", 1000),
        ("grpo.normalize_rewards=false", "grpo.adv_estimator.normalize_rewards", False),
        ("grpo.use_dynamic_sampling=true grpo.batch_multiplier=3", "grpo.batch_multiplier", 3.0),
        ("grpo.batch_multiplier=3", "grpo.batch_multiplier", 1.0),
        ("grpo.val_at_start=true", "grpo.val_at_start", False),
        ("", "grpo.val_period", 0),
        ("", "checkpointing.metric_name", None),
        ("data.train.split_validation_size=0.1", "grpo.val_period", 10),
        ("checkpointing.metric_name=train:reward", "checkpointing.metric_name", "train/reward"),
        (
            "checkpointing.checkpoint_must_save_by=01:02:03:04",
            "checkpointing.must_save_by_seconds",
            93784,
        ),
        ("policy.max_grad_norm=0", "policy.max_grad_norm", None),
        ("policy.max_grad_norm=null", "policy.max_grad_norm", None),
        (f"{MEGATRON} policy.max_grad_norm=3", "policy.max_grad_norm", 3.0),
        (f"{MEGATRON} {M}.optimizer.clip_grad=2", "policy.max_grad_norm", 2.0),
        (f"{MEGATRON} {M}.optimizer.adam_beta2=0.95", "policy.adamw.beta2", 0.95),
        (f"{M}.optimizer.adam_beta2=0.95", "policy.adamw.beta2", 0.999),
        ("policy.optimizer.kwargs.betas=[0.8,0.9]", "policy.adamw.beta1", 0.8),
        (f"{MEGATRON} policy.adam_betas=[0.8,0.9]", "policy.adamw.beta1", 0.8),
        (MEGATRON, "policy.adamw.decay_vectors", False),
        (MEGATRON, "policy.freeze_moe_router", True),
        (f"{MEGATRON} {BALANCED} {M}.moe_aux_loss_coeff=0.5", "policy.moe_aux_loss_coeff", 0.5),
        (f"{MEGATRON} {BALANCED}", "policy.moe_router_load_balancing_type", "seq_aux_loss"),
        (
            f"{MEGATRON} {M}.moe_router_bias_update_rate=1e-3",
            "policy.moe_router_bias_update_rate",
            1e-3,
        ),
        (f"{MEGATRON} policy.freeze_moe_router=false", "policy.freeze_moe_router", False),
        ("policy.decay_vectors=false", "policy.adamw.decay_vectors", False),
        ("policy.lr=1e-4 policy.lr_schedule=constant", "policy.lr_schedule", [constant(1e-4)]),
        (f"{MEGATRON} policy.lr_schedule=constant", "policy.lr_schedule", [constant(5e-6)]),
        (f"{MEGATRON} policy.weight_decay=0", "policy.weight_decay_schedule", [constant(0.0)]),
        (
            f"{MEGATRON} {M}.optimizer.weight_decay=0.1",
            "policy.weight_decay_schedule",
            [constant(0.1)],
        ),
        (
            "policy.dtensor_cfg.activation_checkpointing=true",
            "policy.activation_checkpointing",
            True,
        ),
        (
            "policy.automodel_cfg={enabled:true,activation_checkpointing:true}",
            "policy.activation_checkpointing",
            True,
        ),
        (f"{M}.activation_checkpointing=true", "policy.activation_checkpointing", False),
        ("policy.train_micro_batch_size=2", "policy.logprob_mb_tokens", 1024),
        ("policy.sequence_packing.train_mb_tokens=999", "policy.train_mb_tokens", 999),
        (
            "policy.sequence_packing={enabled:false,train_mb_tokens:9}",
            "policy.train_mb_tokens",
            2048,
        ),
        ("policy.dynamic_batching={enabled:true,train_mb_tokens:9}", "policy.train_mb_tokens", 9),
        (f"{G}.top_k=-1", f"{G}.val_top_k", None),
        (f"{G}.top_k=0", f"{G}.top_k", None),
        (f"{VALIDATED} {G}.top_k=5", f"{G}.val_top_k", 5),
        (f"{VALIDATED} {G}.val_temperature=0", f"{G}.val_temperature", 0.0),
        (f"{G}.vllm_kwargs.max_num_seqs=7", f"{G}.max_batch_sequences", 7),
        (
            f"{G}.vllm_kwargs.max_num_seqs=7 {G}.max_batch_sequences=9",
            f"{G}.max_batch_sequences",
            9,
        ),
        (f"{G}.mcore_generation_config.block_size_tokens=16", f"{G}.page_tokens", 64),
        (
            f"{G}.backend=megatron {G}.mcore_generation_config.block_size_tokens=16",
            f"{G}.page_tokens",
            16,
        ),
        (f"{G}.vllm_cfg.max_model_len=100", "policy.max_total_sequence_length", 100),
        (f"{G}.stop_strings=['\\${{x}}']", f"{G}.stop_strings", ["${x}"]),
        (
            "policy.hf_config_overrides.rope_theta=5",
            "policy.hf_config_overrides",
            {"rope_theta": 5},
        ),
        ("policy.hf_config_overrides=null", "policy.hf_config_overrides", {}),
        ("policy.optimizer=null", "policy.adamw.eps", 1e-8),
    ],
)
def test_keys_reach_the_engine(recipe, tmp_path, overrides, key, expected):
    loaded = recipe(overrides)
    value = loaded.engine
    for name in key.split("."):
        value = value[name]
    assert (value, type(value)) == (expected, type(expected))
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(("value", "is_on"), [("null", False), ("0", False), ("1", True)])
def test_wandb_is_switched_as_loosely_as_nemo_takes_it(recipe, value, is_on):
    assert bool(recipe(f"logger.wandb_enabled={value}").logger["wandb_enabled"]) is is_on


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("logger.mlflow_enabled=true", "metrics.jsonl"),
        ("logger.wandb.entity=us", "wandb_enabled is off"),
        ("loss_fn.positive_example_nll_weight=0.1", "no effect"),
        (f"{MEGATRON} {M}.moe_router_dtype=fp64", "always FP32"),
        (f"{MEGATRON} {M}.moe_aux_loss_coeff=0.1", "no balance loss"),
        (f"{M}.tensor_model_parallel_size=4", "megatron_cfg is not enabled"),
        (f"{M}.optimizer.optimizer=sgd", "megatron_cfg is not enabled"),
        (f"{M}.some_future_option=1", "megatron_cfg is not enabled"),
        (f"{G}.backend=sglang {G}.vllm_cfg.precision=fp8", "backend is not vllm"),
        (f"{G}.vllm_cfg.enforce_eager=true", "another generation backend"),
        ("policy.dtensor_cfg.lora_cfg.dim=8", "switched off"),
        ("grpo.reward_shaping.overlong_buffer_length=null", "reward_shaping is not enabled"),
        ("env.puzzle.size=3", "no dataset"),
        ("env.python.reward=r.py:score", "env_name: python"),
        ("grpo.val_period=5", "no data.validation"),
        (f"{TRUNCATION}_ratio=2", "type is null"),
        ("policy.lr=1e-4 policy.optimizer.kwargs.lr=1e-3", "policy.lr is set"),
        ("policy.lr_schedule=constant policy.min_lr=0", "constant schedule"),
        ("grpo.adv_estimator.normalize_rewards=true grpo.normalize_rewards=false", "wins"),
    ],
)
def test_a_key_without_effect_is_listed_with_its_reason(recipe, tmp_path, overrides, reason):
    loaded = recipe(overrides)
    key = overrides.split()[-1].partition("=")[0]
    assert list(loaded.ignored) == [key]
    assert reason in loaded.ignored[key]
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize("value", ["true", "false"])
def test_defer_fp32_logits_holds_either_way(recipe, value):
    assert recipe(f"{MEGATRON} {M}.defer_fp32_logits={value}").engine == recipe(MEGATRON).engine


@pytest.mark.parametrize(
    ("overrides", "feature"),
    [
        ("data_plane.enabled=true data_plane.backend=nixl", "NIXL"),
        (f"{LORA}.enabled=true {LORA}.use_dora=true", "DoRA"),
        (f"{G}.vllm_cfg.kv_cache_dtype=fp8", "FP8"),
        (f"{MEGATRON} {M}.mtp_num_layers=1", "MTP"),
        ("policy.draft.enabled=true", "draft"),
        ("on_policy_distillation.enabled=true", "teacher"),
        ("data.use_multiple_dataloader=true", "multiple dataloaders"),
        ("policy.optimizer.kwargs.amsgrad=true", "AdamW"),
        (f"{MEGATRON} {M}.model_overrides={{num_layers:2}}", "hf_config_overrides"),
    ],
)
def test_a_missing_feature_is_refused_by_name(recipe, overrides, feature):
    key = overrides.split()[-1].partition("=")[0]
    with pytest.raises(InputError, match=rf": {re.escape(key)}: .* needs .*{feature}.*; set it to"):
        recipe(overrides)


def test_all_missing_features_are_named_at_once(recipe):
    with pytest.raises(InputError, match=r"FP8.*\n.*draft|draft.*\n.*FP8"):
        recipe(f"{G}.vllm_cfg.kv_cache_dtype=fp8 policy.draft.enabled=true")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("grpo.num_promts_per_step", "grpo.num_prompts_per_step"),
        ("polcy.model_name", "policy"),
        ("Policy.lr", "policy"),
        ("policy.temperature", f"{G}.temperature"),
        ("policy.learning_rate", "policy.lr"),
        ("policy.optimizer.lr", "policy.lr"),
        ("data.trian.data_path", "data.train"),
        ("data.train.inptu_key", "data.train.input_key"),
        ("env.pyhton.reward", "env.python"),
        ("env.python.rewards", "env.python.reward"),
        (f"{M}.enabeld", f"{M}.enabled"),
        ("policy.dtensor_cfg.lora_cfg.enable", "policy.dtensor_cfg.lora_cfg.enabled"),
    ],
)
def test_a_misspelt_key_gets_a_suggestion(recipe, typed, meant):
    with pytest.raises(InputError, match=rf"unknown key; did you mean {re.escape(meant)}\?"):
        recipe(f"{typed}=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("grpo.num_prompts_per_step=0", "num_prompts_per_step: must be a whole number from 1"),
        ("grpo.num_prompts_per_step=2.5", "not 2.5"),
        ("grpo.num_prompts_per_step=true", "not true"),
        ("policy.max_total_sequence_length=long", ": policy.max_total_sequence_length: must be"),
        ("grpo.seed=99999999999999999999", "grpo.seed: must be"),
        ("policy.lr=nan", "policy.lr: must be"),
        ("policy.max_grad_norm=inf", "must be a finite number or null"),
        ("policy.max_grad_norm=None", "or null, not 'None'"),
        ("policy.precision=float16", "must be bfloat16 or float32, not 'float16'"),
        ("data.shuffle=1", "must be true or false"),
        (f"{G}.temperature=0", "must be a number above 0"),
        (f"{G}.top_p=1.5", "at most 1"),
        (f"{G}.stop_strings=END", "a list of non-empty strings"),
        (f"{G}=3", "policy.generation: must be a map"),
        ("policy.adam_betas=[0.9,1]", "two numbers"),
        ("policy.optimizer.name=torch.optim.SGD", "not 'torch.optim.SGD'"),
        (f"{MEGATRON} {M}.optimizer.optimizer=muon", "must be adam, not 'muon'"),
        (f"{MEGATRON} {M}.some_future_option=1", "unknown key"),
        (f"{MEGATRON} policy.dtensor_cfg.enabled=true", "disable one of them"),
        ("checkpointing.checkpoint_must_save_by=03:30:00", "DD:HH:MM:SS"),
        (f"{VALIDATED} checkpointing.metric_name=val:acuracy", "must be val:accuracy"),
        ("~policy.model_name", "policy.model_name: is required"),
        ("~data", "data.train: is required"),
        ("data.validation.split=test", "data.validation: needs a data_path"),
        ("data.train=questions.jsonl", "data.train: must be a map"),
        ("data.validation=[{data_path:a},{repeat:0}]", "data.validation.1.repeat: must be"),
        ("data.default.env_name=python", "env.python.reward: is required"),
        ("env.math.math_verify_impl=mine", "must be hf_math_verify or dapo"),
        (
            "data.default.env_name=python env.python={reward:[a,b],reward_weights:[1]}",
            "one weight for each",
        ),
        ("policy.train_global_batch_size=100", "must divide the rollout's 512"),
        ("grpo.use_dynamic_sampling=true grpo.num_generations_per_prompt=1", "at least 2"),
        ("grpo.advantage_clip_low=1 grpo.advantage_clip_high=0", "is above"),
        ("grpo.reward_scaling={enabled:true,source_max:0}", "must be below source_max"),
        (f"{VALIDATED} grpo.stop_at_validation_metric=accuracy", "needs grpo.stop_at_validation_t"),
        ("grpo.skip_reference_policy_logprobs_calculation=true", "kl_penalty: 0"),
        ("loss_fn.ratio_clip_c=1", "must be above 1"),
        ("loss_fn.sequence_level_importance_ratios=true", "token_level_loss: false"),
        ("loss_fn.force_on_policy_ratio=true policy.train_global_batch_size=256", "to 512"),
        ("loss_fn.use_cispo=true loss_fn.token_level_loss=false", "token_level_loss: true"),
        ("loss_fn.use_cispo=true loss_fn.ratio_clip_c=3", "excludes loss_fn.ratio_clip_c"),
        (f"loss_fn.use_cispo=true {GSPO}", "excludes loss_fn.sequence_level"),
        ("loss_fn.use_cispo=true loss_fn.force_on_policy_ratio=true", "excludes loss_fn.force"),
        ("loss_fn.use_cispo=true loss_fn.disable_ppo_ratio=true", "excludes loss_fn.disable"),
        ("loss_fn.use_kl_in_reward=true", "reinforce_plus_plus"),
        (f"{TRUNCATION}_type=tis {TRUNCATION}_ratio=2 {UNCORRECTED}", "correction: true"),
        (f"{CORRECTED} {TRUNCATION}_type=tis", f"needs {TRUNCATION}_ratio"),
        (f"{CORRECTED} {TRUNCATION}_type=icepop {TRUNCATION}_ratio=2", "ratio_min"),
        (
            f"{CORRECTED} {TRUNCATION}_type=tis {TRUNCATION}_ratio=2 {TRUNCATION}_ratio_min=3",
            "is above",
        ),
        (
            f"{CORRECTED} {GSPO} {TRUNCATION}_type=seq-mask-tis {TRUNCATION}_ratio=2 "
            f"{TRUNCATION}_ratio_min=0.5",
            "seq-mask-tis excludes",
        ),
    ],
)
def test_bad_values_and_contradictions_are_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        recipe(overrides)


def test_datasets_are_lists_with_the_default_merged_in(recipe):
    loaded = recipe(
        "grpo.seed=7 data.default={prompt_file:p.txt,input_key:q} data.max_input_seq_length=null "
        "data.validation=[{data_path:a,prompt_file:null,seed:1},{dataset_name:GSM8K,repeat:2}]"
    )
    unset = "dataset_name data_path subset split output_key split_validation_size repeat rows"
    unset += " prompt_key chat_key chosen_key rejected_key system_prompt"
    shared = dict.fromkeys([*unset.split(), "system_prompt_file"]) | {
        "input_key": "q",
        "prompt_file": "p.txt",
        "processor": "math_hf_data_processor",
        "env_name": "math",
        "seed": 7,
    }
    assert loaded.data == {
        "train": [shared | {"data_path": "questions.jsonl"}],
        "validation": [
            shared | {"data_path": "a", "prompt_file": None, "seed": 1},
            shared | {"dataset_name": "GSM8K", "repeat": 2},
        ],
        "hidden_state": ["sliding_puzzle_game"],
        "max_input_seq_length": 512,
        "style": {"add_bos": True, "add_eos": True, "add_generation_prompt": True},
        "only_final": False,
    }
    assert recipe().data["validation"] == []


def test_a_given_reward_scores_every_dataset(recipe, tmp_path):
    overrides = f"{VALIDATED} data.train.env_name=math env.python.reward=r.py:f"
    loaded = recipe(overrides, keywords={"reward": len})
    datasets = loaded.data["train"] + loaded.data["validation"]
    assert [dataset["env_name"] for dataset in datasets] == ["python", "python"]
    assert loaded.env["python"]["reward"] is len
    assert "env.python.reward" not in loaded.identity  # As in the checkpoints of 0.1.0.
    assert_loads_again(loaded, tmp_path, keywords={"reward": len})


def test_the_strictest_environment_in_use_limits_unscored_samples(recipe):
    limits = "env.math.max_unscored_fraction=0.5 env.python={reward:f,max_unscored_fraction:0.1}"
    assert recipe(limits).engine["data"]["max_unscored_fraction"] == 0.5
    both = f"{limits} data.validation={{data_path:a,env_name:python}}"
    assert recipe(both).engine["data"]["max_unscored_fraction"] == 0.1


def test_a_null_chat_template_differs_from_an_absent_one(recipe, tmp_path):
    expected = {"name": "tiny", "chat_template": "default", "chat_template_kwargs": None}
    assert recipe().tokenizer == expected
    plain = recipe("policy.tokenizer.chat_template=null")
    assert plain.tokenizer == expected | {"chat_template": None}
    assert_loads_again(plain, tmp_path)


def test_identity_leaves_out_what_a_resumed_run_may_change(recipe, tmp_path, monkeypatch):
    before = recipe(VALIDATED).identity
    monkeypatch.chdir(tmp_path)
    after = recipe(
        f"{VALIDATED} grpo.max_num_steps=7 grpo.max_num_epochs=3 grpo.val_period=1 "
        "logger.log_dir=x checkpointing.allow_changes=true env.math.num_workers=1 "
        "policy.train_micro_batch_size=1 policy.activation_checkpointing=true "
        f"policy.sequence_packing.enabled=false {G}.page_tokens=16 {G}.backend=megatron"
    ).identity
    assert json.loads(json.dumps(after)) == before


@pytest.mark.parametrize(
    "override",
    [
        "grpo.seed=1",
        "policy.model_name=other",
        "policy.precision=float32",
        "policy.train_global_batch_size=256",
        "policy.optimizer.kwargs.lr=1e-3",
        "policy.lr=1e-3",
        "policy.lr_schedule=constant",
        "policy.generation.top_p=0.5",
        "loss_fn.ratio_clip_max=0.3",
        "grpo.reward_scaling.enabled=true",
        "data.train.data_path=other.jsonl",
        "env.math.math_verify_impl=dapo_math_verify",
    ],
)
def test_identity_names_a_change_to_the_mathematics(recipe, override):
    key = override.partition("=")[0]
    assert recipe(override).identity[key] != recipe().identity.get(key)


def test_paths_are_tried_from_the_working_folder_then_the_recipes(recipe, tmp_path, monkeypatch):
    work = tmp_path / "work"
    work.mkdir()
    for path in (work / "both", tmp_path / "both", tmp_path / "beside"):
        path.touch()
    monkeypatch.chdir(work)
    locate = load("../sums.yaml").locate
    assert locate("both") == work / "both"
    assert locate("beside").resolve() == tmp_path / "beside"
    assert locate("neither") is None
    assert locate("{{ a whole template }}" * 100) is None


NEMO = Path(__file__).parents[3] / "shared/data/nemo-recipes"
needs_nemo = pytest.mark.skipif(not NEMO.is_dir(), reason="NeMo RL's recipes are not in ../shared")


@needs_nemo
@pytest.mark.parametrize("backend", ["", MEGATRON + " policy.dtensor_cfg.enabled=false"])
def test_the_defaults_match_nemos_exemplar(recipe, backend):
    overrides = f"{backend} {VALIDATED} checkpointing.checkpoint_dir=out"
    exemplar = load(NEMO / "examples/configs/grpo_math_1B.yaml", overrides.split())
    assert exemplar.engine == recipe(overrides).engine
