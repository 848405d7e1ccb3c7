#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/recipe_keys.h"
#include "core/types.h"
#include "objectives/policy_loss.h"
#include "objectives/sample.h"

namespace samestep {

enum class Estimator : uint8_t { kGrpo, kReinforcePlusPlus, kGdpo, kOpd };

struct AdvantageConfig {
  Estimator estimator = Estimator::kGrpo;
  bool normalize_rewards = true;           // GRPO and GDPO only.
  bool use_leave_one_out_baseline = true;  // GRPO and GDPO only.
  bool minus_baseline = true;              // Reinforce++ only.
  // These replace the advantages of a turn with that flag. If it has both, the first wins.
  std::optional<double> invalid_tool_call_advantage = {};
  std::optional<double> malformed_thinking_advantage = {};
  std::optional<double> advantage_clip_low;
  std::optional<double> advantage_clip_high;
  // GDPO's, for the reward functions in the order of their names. Empty: each one's own weight.
  std::vector<double> reward_weights = {};
  // A user's, in place of GRPO's formula: from a group's rewards to as many advantages.
  std::function<std::vector<double>(const std::vector<double>&)> custom = {};

  // Whether advantages are standardised over the whole step.
  bool whitens() const {
    return estimator == Estimator::kReinforcePlusPlus || estimator == Estimator::kGdpo;
  }

  SAMESTEP_RECIPE_KEYS(invalid_tool_call_advantage, malformed_thinking_advantage,
                       advantage_clip_low, advantage_clip_high)
};

// Fills Sample::advantages from the rewards of a whole rollout, once its masks are final.
// Each group is its own baseline. Unscored samples get zeros and take no part. Reinforce++ with
// use_kl_in_reward reads the old and reference logprobs of the samples in the loss, and `opd`
// their old and teacher logprobs.
void assign_advantages(std::span<Group> groups, const AdvantageConfig& config,
                       const LossConfig& loss);

// train/advantages/{mean,max,min}, over the generated tokens of the scored samples.
Metrics advantage_metrics(std::span<const Group> groups);

}  // namespace samestep
