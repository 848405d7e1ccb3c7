#include "objectives/rewards.h"

#include <algorithm>
#include <map>

#include "objectives/summary.h"

namespace samestep {
namespace {

double scaled(double score, const RewardScaling& scaling) {
  if (!scaling.enabled) return score;
  const double clamped = std::clamp(score, scaling.source_min, scaling.source_max);
  const double share = (clamped - scaling.source_min) / (scaling.source_max - scaling.source_min);
  return scaling.target_min + share * (scaling.target_max - scaling.target_min);
}

double overlong_penalty(const Sample& sample, const RewardShaping& shaping) {
  const auto& buffer = shaping.overlong_buffer_length;
  const auto& penalty = shaping.overlong_buffer_penalty;
  const auto& limit = shaping.max_response_length;
  if (!buffer || !penalty || !limit || sample.turns.empty()) return 0;
  const Turn& first = sample.turns.front();
  const int64_t excess = (first.end - first.begin) - (*limit - *buffer);
  return std::max(0.0, *penalty * static_cast<double>(excess) / static_cast<double>(*buffer));
}

double shaped(double reward, const Sample& sample, const RewardShaping& shaping) {
  if (!shaping.enabled) return reward;
  if (const auto& coefficient = shaping.stop_properly_penalty_coef) {
    return sample.finish == Finish::kLength ? reward * *coefficient : reward;
  }
  return reward - overlong_penalty(sample, shaping);
}

}  // namespace

void assign_rewards(Group& group, const RewardScaling& scaling, const RewardShaping& shaping) {
  for (Sample& sample : group.samples) {
    sample.reward = sample.score ? shaped(scaled(*sample.score, scaling), sample, shaping) : 0;
  }
}

std::vector<double> scored_rewards(const Group& group) {
  std::vector<double> rewards;
  for (const Sample& sample : group.samples) {
    if (sample.score) rewards.push_back(sample.reward);
  }
  return rewards;
}

bool has_signal(const Group& group, const RewardScaling& scaling) {
  Summary rewards;
  for (const Sample& sample : group.samples) {
    if (sample.score) rewards.add(scaled(*sample.score, scaling));
  }
  return !rewards.is_constant();
}

Metrics reward_details(std::span<const Group> groups, const std::string& prefix) {
  std::map<std::string, Summary> by_name;
  Summary deviations;
  for (const Group& group : groups) {
    const std::vector<double> rewards = scored_rewards(group);
    if (rewards.size() > 1) deviations.add(deviation_of(rewards));
    for (const Sample& sample : group.samples) {
      for (const FunctionScore& term : sample.function_scores)
        by_name["reward/" + term.name].add(term.value);
      for (const auto& [name, value] : sample.notes.measurements) by_name[name].add(value);
    }
  }
  Metrics metrics{{prefix + "reward_std", deviations.mean()}};
  for (const auto& [name, values] : by_name) metrics[prefix + name] = values.mean();
  return metrics;
}

Metrics rollout_metrics(std::span<const Group> groups) {
  Summary score, reward, prompt, generated, total, turns, truncated, stopped;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      if (sample.score) score.add(*sample.score);
      if (sample.score) reward.add(sample.reward);
      prompt.add(static_cast<double>(group.prompt.size()));
      generated.add(static_cast<double>(sample.sampler_logprobs.size()));
      total.add(static_cast<double>(group.prompt.size() + sample.tokens.size()));
      turns.add(static_cast<double>(sample.turns.size()));
      truncated.add(sample.finish == Finish::kLength ? 1 : 0);
      stopped.add(sample.finish == Finish::kStop ? 1 : 0);
    }
  }
  return {
      {"train/reward", reward.mean()},
      {"train/total_reward/mean", score.mean()},
      {"train/unscored_samples", static_cast<double>(total.count() - reward.count())},
      {"train/mean_prompt_length", prompt.mean()},
      {"train/mean_gen_tokens_per_sample", generated.mean()},
      {"train/max_gen_tokens_per_sample", generated.max()},
      {"train/mean_total_tokens_per_sample", total.mean()},
      {"train/total_num_tokens", total.sum()},
      {"train/avg_turns_per_sample", turns.mean()},
      {"train/truncation_rate", truncated.mean()},
      {"train/natural_termination_rate", stopped.mean()},
  };
}

}  // namespace samestep
