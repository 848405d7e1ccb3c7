#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/types.h"
#include "objectives/kl.h"
#include "objectives/sample.h"
#include "objectives/summary.h"

// The policy-gradient loss and its derivative, a sample at a time. docs/mathematics.md has the
// formulas.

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
};

// Unnormalised sums over samples. Adding them up and dividing once, at the end, is what makes the
// result independent of how an optimizer batch is split.
struct LossTotals {
  int64_t samples = 0;  // Those with a valid token.
  int64_t tokens = 0;   // The valid ones.
  int64_t tokens_outside_filter = 0;

  double loss = 0;
  double kl_penalty = 0;

  // A value for each valid token.
  Summary ratio;
  Summary clamped_ratio;
  Summary mult_prob_error;
  Summary gen_kl_error;
  Summary policy_kl_error;
  Summary js_divergence_error;
  Summary entropy;

  // A value for each valid token, or for each sample where the quantity is a sample's.
  Summary importance_weight;
  Summary out_of_bounds;

  LossTotals& operator+=(const LossTotals& other);

  // What the summed loss and the summed parameter gradient are divided by.
  double denominator(const LossConfig& config) const;
  bool empty() const { return tokens == 0; }
  Metrics metrics(const LossConfig& config) const;
};

struct SampleLoss {
  // The derivatives of totals.loss, one for each generated token.
  std::vector<float> gradient;             // With respect to `current`.
  std::vector<float> unfiltered_gradient;  // With respect to `current_unfiltered`.
  LossTotals totals;
};

// `current` holds the logprobs of the sample's generated tokens under the weights being trained,
// and `current_unfiltered` the same without top-k and top-p, which only the KL term reads. A token
// that is -inf in `current` or in the old logprobs is masked and counted. A sample that does not
// count in the loss gives zero gradients and empty totals.
SampleLoss sample_loss(const Sample& sample, std::span<const float> current,
                       std::span<const float> current_unfiltered, const LossConfig& config);

// False if the sample's gradient is zero whatever its current logprobs are.
bool needs_backward(const Sample& sample, const LossConfig& config);

// Merges the metrics of one rollout's optimizer batches, given in order: extremes for _min and
// _max, sums for counts, the last train/grad_norm, and means otherwise. A batch without a valid
// token adds to the counts only.
Metrics combine_updates(std::span<const Metrics> updates);

}  // namespace samestep
