#include "config/run_config.h"

#include "core/files.h"
#include "core/json_fields.h"

// A field is read from the key of the same name.
#define SAMESTEP_READ(fields, config, key) (fields).read(#key, (config).key)

namespace samestep {
namespace {

SamplingFilter read_filter(const JsonFields& generation, const std::string& prefix) {
  return {generation.get<double>(prefix + "temperature"), generation.get_or(prefix + "top_p", 1.0),
          generation.get_or<int64_t>(prefix + "top_k", 0)};
}

QuantisationConfig read_quantisation(const JsonFields& fields) {
  QuantisationConfig config;
  if (!fields.has("format")) return config;
  config.format = fields.choose<WeightFormat>(
      "format", {{"fp8", WeightFormat::kBlockFp8}, {"mxfp8", WeightFormat::kMxFp8}});
  SAMESTEP_READ(fields, config, keep_bf16);
  SAMESTEP_READ(fields, config, first_layers_in_bf16);
  SAMESTEP_READ(fields, config, last_layers_in_bf16);
  return config;
}

AsyncConfig read_async(const JsonFields& fields) {
  AsyncConfig config;
  SAMESTEP_READ(fields, config, max_trajectory_age_steps);
  SAMESTEP_READ(fields, config, in_flight_weight_updates);
  SAMESTEP_READ(fields, config, recompute_kv_cache_after_weight_updates);
  if (!fields.has("sampler")) return config;
  config.sampler =
      fields.choose<SamplerKind>("sampler", {{"in_order", SamplerKind::kInOrder},
                                             {"weight_fifo", SamplerKind::kWeightFifo},
                                             {"windowed", SamplerKind::kWindowed},
                                             {"ready_first", SamplerKind::kReadyFirst}});
  config.sample_freshest_first = fields.get_or("sample_freshest_first", false);
  SAMESTEP_READ(fields, config, min_groups_for_streaming_train);
  SAMESTEP_READ(fields, config, max_inflight_prompts);
  SAMESTEP_READ(fields, config, max_buffered_rollouts);
  return config;
}

GenerationConfig read_generation(const JsonFields& policy) {
  const JsonFields fields = policy.section("generation");
  GenerationConfig config;
  SAMESTEP_READ(fields, config, max_new_tokens);
  SAMESTEP_READ(fields, config, ignore_eos);
  SAMESTEP_READ(policy, config, router_replay);
  config.filter = read_filter(fields, "");
  config.quantisation = read_quantisation(fields.section("quantisation"));
  config.stop_token_ids = fields.get_or<Tokens>("stop_token_ids", {});
  config.stop_strings = fields.get_or<std::vector<std::string>>("stop_strings", {});
  policy.read("max_total_sequence_length", config.limits.max_sequence_tokens);
  SAMESTEP_READ(fields, config.limits, page_tokens);
  SAMESTEP_READ(fields, config.limits, cache_tokens);
  SAMESTEP_READ(fields, config.limits, max_batch_tokens);
  SAMESTEP_READ(fields, config.limits, max_batch_sequences);
  return config;
}

RewardScaling read_scaling(const JsonFields& fields) {
  RewardScaling config;
  SAMESTEP_READ(fields, config, enabled);
  if (!config.enabled) return config;
  SAMESTEP_READ(fields, config, source_min);
  SAMESTEP_READ(fields, config, source_max);
  SAMESTEP_READ(fields, config, target_min);
  SAMESTEP_READ(fields, config, target_max);
  return config;
}

RewardShaping read_shaping(const JsonFields& fields) {
  RewardShaping config;
  SAMESTEP_READ(fields, config, enabled);
  if (!config.enabled) return config;
  SAMESTEP_READ(fields, config, overlong_buffer_length);
  SAMESTEP_READ(fields, config, overlong_buffer_penalty);
  SAMESTEP_READ(fields, config, max_response_length);
  SAMESTEP_READ(fields, config, stop_properly_penalty_coef);
  return config;
}

RolloutConfig read_rollout(const JsonFields& grpo, const JsonFields& data) {
  RolloutConfig config;
  SAMESTEP_READ(grpo, config, num_prompts_per_step);
  SAMESTEP_READ(grpo, config, num_generations_per_prompt);
  SAMESTEP_READ(grpo, config, max_rollout_turns);
  SAMESTEP_READ(grpo, config, max_num_epochs);
  SAMESTEP_READ(grpo, config, use_dynamic_sampling);
  if (config.use_dynamic_sampling) {
    SAMESTEP_READ(grpo, config, dynamic_sampling_max_gen_batches);
    SAMESTEP_READ(grpo, config, batch_multiplier);
  }
  SAMESTEP_READ(data, config, shuffle);
  SAMESTEP_READ(data, config, max_unscored_fraction);
  config.reward_scaling = read_scaling(grpo.section("reward_scaling"));
  config.reward_shaping = read_shaping(grpo.section("reward_shaping"));
  return config;
}

ValidationConfig read_validation(const JsonFields& grpo, const JsonFields& generation) {
  ValidationConfig config;
  SAMESTEP_READ(grpo, config, val_period);
  SAMESTEP_READ(grpo, config, val_start_at);
  SAMESTEP_READ(grpo, config, val_at_start);
  SAMESTEP_READ(grpo, config, val_at_end);
  SAMESTEP_READ(grpo, config, max_val_samples);
  SAMESTEP_READ(grpo, config, val_num_generations_per_prompt);
  SAMESTEP_READ(grpo, config, stop_at_validation_metric);
  SAMESTEP_READ(grpo, config, stop_at_validation_threshold);
  config.filter = read_filter(generation, "val_");
  return config;
}

LossConfig read_loss(const JsonFields& fields) {
  LossConfig config;
  SAMESTEP_READ(fields, config, reference_policy_kl_penalty);
  config.reference_policy_kl_type = fields.choose<KlType>(
      "reference_policy_kl_type", {{"k1", KlType::kK1}, {"k2", KlType::kK2}, {"k3", KlType::kK3}});
  SAMESTEP_READ(fields, config, kl_input_clamp_value);
  SAMESTEP_READ(fields, config, kl_output_clamp_value);
  SAMESTEP_READ(fields, config, use_on_policy_kl_approximation);
  SAMESTEP_READ(fields, config, use_kl_in_reward);
  SAMESTEP_READ(fields, config, ratio_clip_min);
  SAMESTEP_READ(fields, config, ratio_clip_max);
  SAMESTEP_READ(fields, config, ratio_clip_c);
  SAMESTEP_READ(fields, config, token_level_loss);
  SAMESTEP_READ(fields, config, sequence_level_importance_ratios);
  SAMESTEP_READ(fields, config, force_on_policy_ratio);
  SAMESTEP_READ(fields, config, disable_ppo_ratio);
  SAMESTEP_READ(fields, config, use_cispo);
  SAMESTEP_READ(fields, config, use_importance_sampling_correction);
  SAMESTEP_READ(fields, config, truncated_importance_sampling_ratio);
  SAMESTEP_READ(fields, config, truncated_importance_sampling_ratio_min);
  if (const std::string key = "truncated_importance_sampling_type"; fields.has(key)) {
    config.truncated_importance_sampling_type =
        fields.choose<Truncation>(key, {{"tis", Truncation::kTis},
                                        {"icepop", Truncation::kIcepop},
                                        {"seq-mask-tis", Truncation::kSeqMaskTis}});
  }
  return config;
}

BalanceConfig read_balance(const JsonFields& policy) {
  BalanceConfig config;
  // Megatron's aux_loss is over a micro-batch. Here no result may depend on how a batch is split.
  config.moe_router_load_balancing_type = policy.choose<BalanceScope>(
      "moe_router_load_balancing_type", {{"none", BalanceScope::kNone},
                                         {"aux_loss", BalanceScope::kBatch},
                                         {"global_aux_loss", BalanceScope::kBatch},
                                         {"seq_aux_loss", BalanceScope::kSequence}});
  SAMESTEP_READ(policy, config, moe_aux_loss_coeff);
  SAMESTEP_READ(policy, config, moe_router_bias_update_rate);
  return config;
}

AdvantageConfig read_advantages(const JsonFields& grpo) {
  const JsonFields fields = grpo.section("adv_estimator");
  AdvantageConfig config;
  config.estimator = fields.choose<Estimator>(
      "name", {{"grpo", Estimator::kGrpo}, {"reinforce_plus_plus", Estimator::kReinforcePlusPlus}});
  SAMESTEP_READ(fields, config, normalize_rewards);
  SAMESTEP_READ(fields, config, use_leave_one_out_baseline);
  SAMESTEP_READ(fields, config, minus_baseline);
  SAMESTEP_READ(grpo, config, invalid_tool_call_advantage);
  SAMESTEP_READ(grpo, config, malformed_thinking_advantage);
  SAMESTEP_READ(grpo, config, advantage_clip_low);
  SAMESTEP_READ(grpo, config, advantage_clip_high);
  return config;
}

Schedule read_schedule(const JsonFields& policy, const std::string& key) {
  Schedule schedule;
  for (const nlohmann::json& item : policy.raw(key)) {
    const JsonFields fields(item, "recipe", concat("policy.", key, "."));
    Phase& phase = schedule.emplace_back();
    phase.shape = fields.choose<Shape>("shape", {{"constant", Shape::kConstant},
                                                 {"linear", Shape::kLinear},
                                                 {"cosine", Shape::kCosine},
                                                 {"inverse_sqrt", Shape::kInverseSqrt},
                                                 {"exponential", Shape::kExponential}});
    SAMESTEP_READ(fields, phase, start);
    SAMESTEP_READ(fields, phase, from);
    SAMESTEP_READ(fields, phase, to);
    SAMESTEP_READ(fields, phase, steps);
  }
  return schedule;
}

OptimizerConfig read_optimizer(const JsonFields& policy) {
  const JsonFields fields = policy.section("adamw");
  OptimizerConfig config;
  SAMESTEP_READ(fields, config, beta1);
  SAMESTEP_READ(fields, config, beta2);
  SAMESTEP_READ(fields, config, eps);
  SAMESTEP_READ(fields, config, decay_vectors);
  SAMESTEP_READ(policy, config, max_grad_norm);
  SAMESTEP_READ(policy, config, freeze_moe_router);
  config.lr_schedule = read_schedule(policy, "lr_schedule");
  config.weight_decay_schedule = read_schedule(policy, "weight_decay_schedule");
  return config;
}

LearnerConfig read_learner(const JsonFields& recipe) {
  const JsonFields grpo = recipe.section("grpo");
  const JsonFields policy = recipe.section("policy");
  LearnerConfig config;
  config.trainer.loss = read_loss(recipe.section("loss_fn"));
  config.trainer.balance = read_balance(policy);
  ScoringOptions& scoring = config.trainer.scoring;
  scoring.chunk_size = policy.get_or("logprob_chunk_size", scoring.chunk_size);
  SAMESTEP_READ(policy, scoring, activation_checkpointing);
  SAMESTEP_READ(policy, config.trainer, train_mb_tokens);
  SAMESTEP_READ(policy, config.trainer, logprob_mb_tokens);
  config.optimizer = read_optimizer(policy);
  SAMESTEP_READ(recipe.section("parallel"), config.trainer, prepad);
  SAMESTEP_READ(recipe.section("parallel"), config.optimizer, defer_grad_sync);
  config.advantages = read_advantages(grpo);
  SAMESTEP_READ(policy, config, train_global_batch_size);
  SAMESTEP_READ(grpo, config, seq_logprob_error_threshold);
  SAMESTEP_READ(grpo, config, overlong_filtering);
  return config;
}

LoraConfig read_lora(const JsonFields& fields, int64_t seed) {
  LoraConfig config;
  SAMESTEP_READ(fields, config, dim);
  SAMESTEP_READ(fields, config, alpha);
  SAMESTEP_READ(fields, config, target_modules);
  SAMESTEP_READ(fields, config, exclude_modules);
  config.given = fields.get_or<std::vector<std::string>>("given", {});
  config.init = fields.choose<LoraInit>("init", {{"xavier", LoraInit::kXavier},
                                                 {"kaiming", LoraInit::kKaiming},
                                                 {"normal", LoraInit::kNormal}});
  config.seed = seed;
  return config;
}

Layout read_layout(const JsonFields& fields) {
  Layout layout;
  SAMESTEP_READ(fields, layout, tensor);
  SAMESTEP_READ(fields, layout, pipeline);
  SAMESTEP_READ(fields, layout, expert);
  SAMESTEP_READ(fields, layout, expert_tensor);
  SAMESTEP_READ(fields, layout, ranks_per_domain);
  SAMESTEP_READ(fields, layout, first_stage_layers);
  SAMESTEP_READ(fields, layout, last_stage_layers);
  return layout;
}

ParallelConfig read_parallel(const JsonFields& fields) {
  ParallelConfig config{
      read_layout(fields.section("trainer")), read_layout(fields.section("sampler")), {}};
  config.dispatch.kind = fields.choose<DispatcherKind>(
      "dispatcher",
      {{"alltoall", DispatcherKind::kAllToAll}, {"hybridep", DispatcherKind::kHybridEp}});
  SAMESTEP_READ(fields, config.dispatch, chunk_tokens);
  SAMESTEP_READ(fields, config, sampler_ranks);
  return config;
}

CheckpointConfig read_checkpointing(const JsonFields& fields) {
  CheckpointConfig config;
  if (!fields.get<bool>("enabled")) return config;
  config.checkpoint_dir = fields.get<std::string>("checkpoint_dir");
  SAMESTEP_READ(fields, config, save_period);
  SAMESTEP_READ(fields, config, save_optimizer);
  SAMESTEP_READ(fields, config, metric_name);
  SAMESTEP_READ(fields, config, higher_is_better);
  SAMESTEP_READ(fields, config, keep_top_k);
  SAMESTEP_READ(fields, config, must_save_by_seconds);
  SAMESTEP_READ(fields, config, allow_changes);
  config.fresh = fields.get_or("fresh", false);
  for (const auto& [key, value] : fields.raw("identity").items())
    config.identity[key] = value.dump();
  return config;
}

}  // namespace

RunConfig parse_run_config(const std::string& json) {
  const nlohmann::json parsed = parse_json(json, "recipe");
  const JsonFields recipe(parsed, "recipe");
  const JsonFields grpo = recipe.section("grpo");
  const JsonFields policy = recipe.section("policy");
  RunConfig config;
  config.model_folder = policy.get<std::string>("model_folder");
  if (policy.has("model_additions"))
    config.model_additions = read_model_additions(policy.section("model_additions"));
  config.hf_config_overrides = policy.raw("hf_config_overrides").dump();
  config.precision = policy.choose<Precision>(
      "precision", {{"bfloat16", Precision::kBfloat16}, {"float32", Precision::kFloat32}});
  config.device = recipe.get_or("device", config.device);
  SAMESTEP_READ(policy, config, moe_router_enable_expert_bias);
  SAMESTEP_READ(grpo, config, seed);
  config.samples_only = recipe.get_or("samples_only", false);
  if (policy.has("lora") && !config.samples_only)
    config.lora = read_lora(policy.section("lora"), config.seed);
  SAMESTEP_READ(grpo, config, max_num_steps);
  SAMESTEP_READ(recipe.section("logger"), config, rollout_groups_per_step);
  config.parallel = read_parallel(recipe.section("parallel"));
  config.async_grpo = read_async(grpo.section("async_grpo"));
  config.generation = read_generation(policy);
  config.rollout = read_rollout(grpo, recipe.section("data"));
  config.learner = read_learner(recipe);
  config.validation = read_validation(grpo, policy.section("generation"));
  config.checkpointing = read_checkpointing(recipe.section("checkpointing"));
  return config;
}

}  // namespace samestep
