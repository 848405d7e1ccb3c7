#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/recipe_keys.h"
#include "core/types.h"
#include "objectives/custom_loss.h"
#include "objectives/kl.h"
#include "objectives/objective.h"

// The policy-gradient loss and its derivative, for one sample. docs/algorithms.md has the formulas.

namespace samestep {

// What becomes of an importance weight outside its bounds.
enum class Truncation : uint8_t {
  kTis,         // It is clamped.
  kIcepop,      // It is zeroed.
  kSeqMaskTis,  // The bounds are on a sample's geometric mean, and all its weights are zeroed.
};

// The recipe's loss_fn section.
struct LossConfig {
  double reference_policy_kl_penalty = 0.01;
  KlType reference_policy_kl_type = KlType::kK3;
  std::optional<double> kl_input_clamp_value = 20;
  std::optional<double> kl_output_clamp_value = 10;
  bool use_on_policy_kl_approximation = false;
  bool use_kl_in_reward = false;

  double ratio_clip_min = 0.2;
  double ratio_clip_max = 0.2;
  std::optional<double> ratio_clip_c;
  bool token_level_loss = true;
  bool sequence_level_importance_ratios = false;
  bool force_on_policy_ratio = false;
  bool disable_ppo_ratio = false;
  bool use_cispo = false;

  bool use_importance_sampling_correction = false;
  std::optional<Truncation> truncated_importance_sampling_type;
  std::optional<double> truncated_importance_sampling_ratio;
  std::optional<double> truncated_importance_sampling_ratio_min;

  std::optional<int64_t> constant_length;  // Dr. GRPO: it divides each sample's sum.
  double entropy_bonus = 0;
  std::optional<CustomLoss> custom;

  bool takes_over(bool CustomLoss::* term) const { return custom && (*custom).*term; }
  bool is_token_level() const { return token_level_loss && !constant_length; }
  bool has_importance_weights() const {
    return use_importance_sampling_correction && !takes_over(&CustomLoss::reads_sampler);
  }
  double kl_loss_weight() const {
    if (use_kl_in_reward || takes_over(&CustomLoss::reads_reference)) return 0;
    return reference_policy_kl_penalty;
  }
  bool needs_reference() const {
    return reference_policy_kl_penalty > 0 || takes_over(&CustomLoss::reads_reference);
  }
  bool needs_entropy() const {
    return entropy_bonus != 0 || takes_over(&CustomLoss::reads_entropy);
  }

  SAMESTEP_RECIPE_KEYS(reference_policy_kl_penalty, kl_input_clamp_value, kl_output_clamp_value,
                       use_on_policy_kl_approximation, use_kl_in_reward, ratio_clip_min,
                       ratio_clip_max, ratio_clip_c, token_level_loss,
                       sequence_level_importance_ratios, force_on_policy_ratio, disable_ppo_ratio,
                       use_cispo, use_importance_sampling_correction,
                       truncated_importance_sampling_ratio, truncated_importance_sampling_ratio_min,
                       constant_length, entropy_bonus)
};

// What the loss knows of a token that is not masked.
struct ValidToken {
  size_t index = 0;
  double sampler = 0;
  double old = 0;
  double current = 0;
  double advantage = 0;
  double weight = 1;  // Of its policy term: its importance weight, times its sample's scale.
};

// All of a sample's loss but its policy term, and the tokens that are to get one.
struct PartialLoss {
  SampleLoss loss;
  std::vector<ValidToken> tokens;
};

// A token that is -inf in the current or the old logprobs is masked and counted. A sample that does
// not count in the loss gives zero gradients and empty totals.
SampleLoss sample_loss(const ScoredSample& scored, const LossConfig& config);
PartialLoss without_policy_term(const ScoredSample& scored, const LossConfig& config);

// False if the sample has no advantage, and no other term of the loss is known to need it.
bool needs_backward(const Sample& sample, const LossConfig& config);

// Of one optimizer batch.
Metrics loss_metrics(const LossTotals& totals, const LossConfig& config);

}  // namespace samestep
