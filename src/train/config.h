#pragma once

#include <cstdint>
#include <optional>

#include "model/batch.h"
#include "moe/balance_config.h"
#include "objectives/advantages.h"
#include "objectives/policy_loss.h"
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
};

struct TrainerConfig {
  LossConfig loss;
  BalanceConfig balance;
  ScoringOptions scoring;
  int64_t train_mb_tokens = 2048;
  int64_t logprob_mb_tokens = 2048;
  bool prepad = false;  // Agree on Batch::padded_rows before each pass.
};

struct LearnerConfig {
  TrainerConfig trainer;
  OptimizerConfig optimizer;
  AdvantageConfig advantages;
  std::optional<int64_t> train_global_batch_size;  // Unset: the whole rollout.
  std::optional<double> seq_logprob_error_threshold;
  bool overlong_filtering = false;
};

}  // namespace samestep
