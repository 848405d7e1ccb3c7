#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/interval.h"
#include "core/precision.h"
#include "core/recipe_keys.h"
#include "model/files/model_source.h"
#include "model/lora_config.h"
#include "model/quantisation.h"
#include "moe/dispatch_config.h"
#include "objectives/distillation.h"
#include "objectives/dpo.h"
#include "objectives/grpo.h"
#include "objectives/rewards.h"
#include "parallel/layout.h"
#include "rollout/request.h"
#include "train/config.h"

// A run's settings. Fields are named after their keys in docs/reference/recipe.md.
namespace samestep {

struct GenerationConfig {
  int64_t max_new_tokens = 512;
  SamplingFilter filter;
  Tokens stop_token_ids;  // Besides the model's own.
  std::vector<std::string> stop_strings;
  bool ignore_eos = false;
  bool router_replay = false;
  SamplerLimits limits;
  QuantisationConfig quantisation;

  SAMESTEP_RECIPE_KEYS(max_new_tokens, ignore_eos, stop_token_ids, stop_strings)
};

struct RolloutConfig {
  int64_t num_prompts_per_step = 32;
  int64_t num_generations_per_prompt = 16;
  int64_t max_rollout_turns = 1;
  bool shuffle = true;
  int64_t max_num_epochs = 1;
  bool use_dynamic_sampling = false;
  int64_t dynamic_sampling_max_gen_batches = 10;
  double batch_multiplier = 1;
  RewardScaling reward_scaling;
  RewardShaping reward_shaping;
  double max_unscored_fraction = 0.2;

  int64_t samples_per_step() const { return num_prompts_per_step * num_generations_per_prompt; }
  int64_t prompts_per_batch() const {
    const double multiplier = use_dynamic_sampling ? batch_multiplier : 1;
    return std::max<int64_t>(1,
                             std::llround(static_cast<double>(num_prompts_per_step) * multiplier));
  }

  SAMESTEP_RECIPE_KEYS(num_prompts_per_step, num_generations_per_prompt, max_rollout_turns,
                       max_num_epochs, use_dynamic_sampling, dynamic_sampling_max_gen_batches,
                       batch_multiplier)
};

struct ValidationConfig {
  int64_t val_period = 10;  // 0 for none.
  int64_t val_start_at = -1;
  bool val_at_start = false;
  bool val_at_end = false;
  std::optional<int64_t> max_val_samples = 256;
  int64_t val_num_generations_per_prompt = 1;
  SamplingFilter filter;
  std::optional<std::string> stop_at_validation_metric;
  std::optional<double> stop_at_validation_threshold;

  int64_t prompts_of(int64_t all) const { return std::min(all, max_val_samples.value_or(all)); }

  SAMESTEP_RECIPE_KEYS(val_period, val_start_at, val_at_start, val_at_end, max_val_samples,
                       val_num_generations_per_prompt, stop_at_validation_metric,
                       stop_at_validation_threshold)
};

struct CheckpointConfig {
  std::optional<std::filesystem::path> checkpoint_dir;  // Unset: neither save nor resume.
  int64_t save_period = 10;
  bool save_optimizer = true;
  std::optional<std::string> metric_name;
  bool higher_is_better = true;
  std::optional<int64_t> keep_top_k = 3;
  std::optional<double> must_save_by_seconds;  // From the run's construction.
  bool allow_changes = false;
  bool fresh = false;  // Sets the checkpoints aside, instead of resuming.
  // What may not change on resume, as text by recipe key.
  std::map<std::string, std::string> identity;

  SAMESTEP_RECIPE_KEYS(save_period, save_optimizer, metric_name, higher_is_better, keep_top_k,
                       must_save_by_seconds, allow_changes)
};

struct ParallelConfig {
  Layout trainer;
  Layout sampler;  // It has no pipeline.
  DispatchConfig dispatch;
  int64_t sampler_ranks = 0;         // The last N ranks only sample. At 0 every rank does both.
  std::optional<bool> offload = {};  // Unset: if it is needed. See workers/residency.h.

  bool is_colocated() const { return sampler_ranks == 0; }
  Interval trainers(int64_t ranks) const { return {0, ranks - sampler_ranks}; }
  Interval samplers(int64_t ranks) const {
    return is_colocated() ? Interval{0, ranks} : Interval{ranks - sampler_ranks, sampler_ranks};
  }
};

// Which groups a step trains on. NeMo RL's single controller calls these "samplers".
enum class SamplerKind : uint8_t {
  kInOrder,     // Those that were drawn for it.
  kWeightFifo,  // Those of the oldest weights.
  kWindowed,    // Any within the lag. Older ones are dropped.
  kReadyFirst,  // Any. The lag bounds only how far sampling leads.
};

struct AsyncConfig {
  int64_t max_trajectory_age_steps = 0;  // The lag. At 0 the run is synchronous.
  bool in_flight_weight_updates = false;
  bool recompute_kv_cache_after_weight_updates = false;
  SamplerKind sampler = SamplerKind::kInOrder;
  bool sample_freshest_first = false;
  std::optional<int64_t> min_groups_for_streaming_train;  // Unset: a step is taken whole.
  std::optional<int64_t> max_inflight_prompts;            // Unset: a batch at a time.
  std::optional<int64_t> max_buffered_rollouts;           // Groups, in flight or ready.

  bool streams() const { return min_groups_for_streaming_train.has_value(); }
  // Whether what is trained is independent of timing.
  bool is_repeatable() const {
    return max_trajectory_age_steps == 0 && sampler != SamplerKind::kWindowed;
  }

  SAMESTEP_RECIPE_KEYS(max_trajectory_age_steps, in_flight_weight_updates,
                       recompute_kv_cache_after_weight_updates, min_groups_for_streaming_train,
                       max_inflight_prompts, max_buffered_rollouts)
};

// The ranks that train also hold the teacher, in a layout of its own.
struct TeacherConfig {
  ModelSource model;
  std::string hf_config_overrides = "{}";
  Layout layout = {};
  QuantisationConfig quantisation = {};
};

enum class ObjectiveKind : uint8_t { kGrpo, kSft, kDpo, kDistillation };

struct RunConfig {
  ObjectiveKind objective_kind = ObjectiveKind::kGrpo;
  std::filesystem::path model_folder;
  ModelAdditions model_additions;  // If the recipe names an adapter or a checkpoint.
  std::string hf_config_overrides = "{}";
  Precision precision = Precision::kBfloat16;
  std::string device = "cpu";                         // This rank's, as torch names it.
  std::optional<bool> moe_router_enable_expert_bias;  // It must agree with the model.
  std::optional<LoraConfig> lora;
  bool samples_only = false;  // For an evaluation: no rank holds a trainer, or adapters.
  int64_t seed = 42;
  int64_t max_num_steps = 1'000'000;
  std::optional<int64_t> rollout_groups_per_step = 8;  // To log. Unset: all.
  ParallelConfig parallel;
  AsyncConfig async_grpo;
  GenerationConfig generation;
  RolloutConfig rollout;  // Without a sampler, a "prompt" is a row, and its samples are given.
  LearnerConfig learner;  // Its filter is overwritten by generation's.
  GrpoConfig grpo;
  DpoConfig dpo;
  DistillationConfig distillation;
  std::optional<TeacherConfig> teacher;
  ValidationConfig validation;
  CheckpointConfig checkpointing;

  // A new one each time, as an objective may keep a step's statistics.
  std::unique_ptr<Objective> objective() const;
  // The recipe's section for the objective, which also says how long the run is.
  std::string section() const;
  // Otherwise the dataset holds the samples.
  bool has_sampler() const {
    return objective_kind != ObjectiveKind::kSft && objective_kind != ObjectiveKind::kDpo;
  }
  // Under LoRA the reference is the policy without its trained adapters.
  bool has_reference_model() const { return objective()->needs_reference() && !lora; }
  // Otherwise the sampler reads the trainer's weights in place.
  bool sampler_has_own_model() const {
    return has_sampler() &&
           (!parallel.is_colocated() || parallel.sampler != parallel.trainer.with_whole_rows() ||
            generation.quantisation.format);
  }
};

// Reads the JSON that the Python edge resolves a recipe to. That has checked the values already.
RunConfig parse_run_config(const std::string& json);

}  // namespace samestep
