#pragma once

#include <cstdint>
#include <optional>

#include "core/recipe_keys.h"
#include "model/batch_layout.h"
#include "moe/balance_config.h"
#include "train/schedule.h"

namespace samestep {

struct OptimizerConfig {
  Schedule lr_schedule{{.from = 5e-6}};
  Schedule weight_decay_schedule{{.from = 0.01}};
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool decay_vectors = true;  // Biases and norms.
  std::optional<double> max_grad_norm = 1;
  bool freeze_moe_router = false;
  bool defer_grad_sync = false;

  SAMESTEP_RECIPE_KEYS(max_grad_norm, freeze_moe_router)
};

struct TrainerConfig {
  BalanceConfig balance;
  ScoringOptions scoring;
  int64_t train_mb_tokens = 2048;
  int64_t logprob_mb_tokens = 2048;
  bool keeps_groups_whole = false;  // As the objective asks.

  SAMESTEP_RECIPE_KEYS(train_mb_tokens, logprob_mb_tokens)
};

struct LearnerConfig {
  TrainerConfig trainer;
  OptimizerConfig optimizer;
  std::optional<int64_t> train_global_batch_size;  // Unset: the whole rollout.
  int64_t passes_per_rollout = 1;

  int64_t batch_size(int64_t samples) const { return train_global_batch_size.value_or(samples); }
  bool has_several_updates(int64_t samples) const {
    return batch_size(samples) < samples || passes_per_rollout > 1;
  }
};

}  // namespace samestep
