#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/recipe_keys.h"
#include "core/types.h"
#include "objectives/kl.h"
#include "objectives/objective.h"

// The policy-gradient loss and its derivative, for one sample. docs/migrating.md has the formulas.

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

  double kl_loss_weight() const { return use_kl_in_reward ? 0 : reference_policy_kl_penalty; }
  bool needs_reference() const { return reference_policy_kl_penalty > 0; }

  SAMESTEP_RECIPE_KEYS(reference_policy_kl_penalty, kl_input_clamp_value, kl_output_clamp_value,
                       use_on_policy_kl_approximation, use_kl_in_reward, ratio_clip_min,
                       ratio_clip_max, ratio_clip_c, token_level_loss,
                       sequence_level_importance_ratios, force_on_policy_ratio, disable_ppo_ratio,
                       use_cispo, use_importance_sampling_correction,
                       truncated_importance_sampling_ratio, truncated_importance_sampling_ratio_min)
};

// `current` holds the logprobs of the sample's generated tokens under the weights being trained,
// and `current_unfiltered` the same without top-k and top-p, which only the KL term reads. A token
// that is -inf in `current` or in the old logprobs is masked and counted. A sample that does not
// count in the loss gives zero gradients and empty totals.
SampleLoss sample_loss(const Sample& sample, std::span<const float> current,
                       std::span<const float> current_unfiltered, const LossConfig& config);

// False if the sample's gradient is zero whatever its current logprobs are.
bool needs_backward(const Sample& sample, const LossConfig& config);

// Of one optimizer batch.
Metrics loss_metrics(const LossTotals& totals, const LossConfig& config);

}  // namespace samestep
