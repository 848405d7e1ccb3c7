"""What keys mean together: which switch others off, and which contradict each other."""

from collections.abc import Iterable, Iterator

from samestep._recipe import keys
from samestep._recipe.datasets import Dataset
from samestep._recipe.settings import Settings

_TRUNCATION = "truncated_importance_sampling"

Rule = tuple[object, str, str]  # Whether it is broken, the key to blame, and what to say.


def has_validation(train: list[Dataset], validation: list[Dataset]) -> bool:
    return bool(validation) or any(dataset["split_validation_size"] for dataset in train)


def switch_off_unused(s: Settings, validates: bool) -> None:
    if not validates:
        _switch_off_validation(s)
    for section in (
        *("grpo.reward_shaping", "grpo.reward_scaling"),
        *("policy.sequence_packing", "policy.dynamic_batching"),
    ):
        if not s[f"{section}.enabled"]:
            s.switch_off(f"{section} is not enabled", section)
    if s["policy.dynamic_batching.enabled"]:
        s.switch_off("policy.dynamic_batching is enabled, and wins", "policy.sequence_packing")
    if s["grpo.reward_shaping.stop_properly_penalty_coef"] is not None:
        names = "overlong_buffer_length", "overlong_buffer_penalty", "max_response_length"
        overlong = (f"grpo.reward_shaping.{name}" for name in names)
        s.switch_off("stop_properly_penalty_coef is set, and wins", *overlong)
    if not s["logger.wandb_enabled"]:
        s.switch_off("logger.wandb_enabled is off", "logger.wandb")
    if not s["grpo.use_dynamic_sampling"]:
        dynamic = "grpo.batch_multiplier", "grpo.dynamic_sampling_max_gen_batches"
        s.switch_off("grpo.use_dynamic_sampling is off", *dynamic)
    if not s[f"loss_fn.{_TRUNCATION}_type"]:
        bounds = f"loss_fn.{_TRUNCATION}_ratio", f"loss_fn.{_TRUNCATION}_ratio_min"
        s.switch_off(f"loss_fn.{_TRUNCATION}_type is null", *bounds)


def _switch_off_validation(s: Settings) -> None:
    marks = (".val_", ".max_val_", ".stop_at_validation_")
    unused = [key for key in keys.HONOURED if any(mark in key for mark in marks)]
    if str(s.given.get("checkpointing.metric_name", "val:")).startswith("val:"):
        unused += ["checkpointing.metric_name", "checkpointing.higher_is_better"]
    s.switch_off("there is no data.validation and no split_validation_size", *unused)


def refuse_contradictions(s: Settings, more: Iterable[Rule]) -> None:
    for broken, key, problem in (*_run_rules(s), *more, *_loss_rules(s), *_truncation_rules(s)):
        if broken:
            raise s.error(key, problem)


def _run_rules(s: Settings) -> Iterator[Rule]:
    grpo, scaling = s.section("grpo"), s.section("grpo.reward_scaling")
    rollout = grpo["num_prompts_per_step"] * grpo["num_generations_per_prompt"]
    batch = s["policy.train_global_batch_size"]
    low, high = grpo["advantage_clip_low"], grpo["advantage_clip_high"]
    yield not s["policy.model_name"], "policy.model_name", "is required: a hub name or a folder"
    yield (
        rollout % batch,
        "policy.train_global_batch_size",
        f"{batch} must divide the rollout's {rollout} samples (prompts x generations)",
    )
    yield (
        s["loss_fn.force_on_policy_ratio"] and batch != rollout,
        "loss_fn.force_on_policy_ratio",
        f"needs one update a rollout; set policy.train_global_batch_size to {rollout}",
    )
    yield (
        grpo["use_dynamic_sampling"] and grpo["num_generations_per_prompt"] < 2,
        "grpo.use_dynamic_sampling",
        "needs grpo.num_generations_per_prompt of at least 2, or no group's rewards can differ",
    )
    yield (
        None not in (low, high) and low > high,
        "grpo.advantage_clip_low",
        "is above grpo.advantage_clip_high",
    )
    yield (
        scaling["source_min"] >= scaling["source_max"],
        "grpo.reward_scaling.source_min",
        "must be below source_max",
    )
    yield (
        grpo["stop_at_validation_metric"] and grpo["stop_at_validation_threshold"] is None,
        "grpo.stop_at_validation_metric",
        "needs grpo.stop_at_validation_threshold",
    )


def _loss_rules(s: Settings) -> Iterator[Rule]:
    loss = s.section("loss_fn")
    has_kl, dual_clip = loss["reference_policy_kl_penalty"] > 0, loss["ratio_clip_c"]
    yield dual_clip is not None and dual_clip <= 1, "loss_fn.ratio_clip_c", "must be above 1"
    for rival in (
        *("ratio_clip_c", "sequence_level_importance_ratios"),
        *("force_on_policy_ratio", "disable_ppo_ratio"),
    ):
        yield loss["use_cispo"] and loss[rival], "loss_fn.use_cispo", f"excludes loss_fn.{rival}"
    for name, token_level in {"use_cispo": True, "sequence_level_importance_ratios": False}.items():
        yield (
            loss[name] and loss["token_level_loss"] != token_level,
            f"loss_fn.{name}",
            f"needs loss_fn.token_level_loss: {str(token_level).lower()}",
        )
    yield (
        has_kl and loss["use_kl_in_reward"] and s["grpo.adv_estimator.name"] == "grpo",
        "loss_fn.use_kl_in_reward",
        "needs grpo.adv_estimator.name: reinforce_plus_plus, or the KL penalty applies nowhere",
    )
    yield (
        has_kl and s["grpo.skip_reference_policy_logprobs_calculation"],
        "grpo.skip_reference_policy_logprobs_calculation",
        "needs loss_fn.reference_policy_kl_penalty: 0",
    )


def _truncation_rules(s: Settings) -> Iterator[Rule]:
    key, high_key, low_key = (f"loss_fn.{_TRUNCATION}_{x}" for x in ("type", "ratio", "ratio_min"))
    kind, high, low = s[key], s[high_key], s[low_key]
    if kind is None:
        return
    correction = "loss_fn.use_importance_sampling_correction"
    gspo = "loss_fn.sequence_level_importance_ratios"
    yield not s[correction], key, f"needs {correction}: true"
    yield high is None, key, f"needs {high_key}"
    yield low is None and kind != "tis", key, f"{kind} needs {low_key}"
    yield None not in (low, high) and low > high, low_key, f"is above {high_key}"
    yield kind == "seq-mask-tis" and s[gspo], key, f"{kind} excludes {gspo}"
