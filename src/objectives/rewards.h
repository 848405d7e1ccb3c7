#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/recipe_keys.h"
#include "core/types.h"
#include "objectives/sample.h"

namespace samestep {

// Clamps a score to the source range and maps that linearly onto the target range.
struct RewardScaling {
  bool enabled = false;
  double source_min = 0;
  double source_max = 1;
  double target_min = 0;
  double target_max = 1;

  SAMESTEP_RECIPE_KEYS(enabled, source_min, source_max, target_min, target_max)
};

// Penalises length: DAPO's ramp over the last tokens of the budget, given all three of its keys.
struct RewardShaping {
  bool enabled = false;
  std::optional<int64_t> overlong_buffer_length = 128;
  std::optional<double> overlong_buffer_penalty = 1;
  std::optional<int64_t> max_response_length = 512;
  // If set, it replaces the ramp: the reward of a truncated sample is multiplied by it.
  std::optional<double> stop_properly_penalty_coef;

  SAMESTEP_RECIPE_KEYS(enabled, overlong_buffer_length, overlong_buffer_penalty,
                       max_response_length, stop_properly_penalty_coef)
};

// Turns each sample's score into its reward. An unscored sample gets 0, which nothing reads.
void assign_rewards(Group& group, const RewardScaling& scaling, const RewardShaping& shaping);

// Of its scored samples, in order.
std::vector<double> scored_rewards(const Group& group);

// Whether dynamic sampling keeps the group: two of its scaled, unshaped scores differ.
bool has_signal(const Group& group, const RewardScaling& scaling);

// Under `prefix`: reward/<function>, the mean of what each function gave, the mean of each
// measurement, and reward_std, the mean deviation of the rewards within a group.
Metrics reward_details(std::span<const Group> groups, const std::string& prefix);

// Rewards, lengths and endings. train/reward covers the scored samples, the rest cover all.
Metrics rollout_metrics(std::span<const Group> groups);

}  // namespace samestep
