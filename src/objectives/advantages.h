#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/recipe_keys.h"
#include "core/types.h"
#include "objectives/policy_loss.h"
#include "objectives/sample.h"

namespace samestep {

enum class Estimator : uint8_t { kGrpo, kReinforcePlusPlus };

struct AdvantageConfig {
  Estimator estimator = Estimator::kGrpo;
  bool normalize_rewards = true;           // GRPO only.
  bool use_leave_one_out_baseline = true;  // GRPO only.
  bool minus_baseline = true;              // Reinforce++ only.
  // These replace the advantages of a turn with that flag. If it has both, the first wins.
  std::optional<double> invalid_tool_call_advantage = {};
  std::optional<double> malformed_thinking_advantage = {};
  std::optional<double> advantage_clip_low;
  std::optional<double> advantage_clip_high;

  SAMESTEP_RECIPE_KEYS(invalid_tool_call_advantage, malformed_thinking_advantage,
                       advantage_clip_low, advantage_clip_high)
};

// Fills Sample::advantages from the rewards of a whole rollout, once its masks are final.
// Each group is its own baseline. Unscored samples get zeros and take no part. Reinforce++ with
// use_kl_in_reward reads the old and reference logprobs of the samples in the loss.
void assign_advantages(std::span<Group> groups, const AdvantageConfig& config,
                       const LossConfig& loss);

// train/advantages/{mean,max,min}, over the generated tokens of the scored samples.
Metrics advantage_metrics(std::span<const Group> groups);

}  // namespace samestep
