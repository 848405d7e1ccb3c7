#include "objectives/advantages.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "core/error.h"
#include "objectives/kl.h"
#include "objectives/rewards.h"
#include "objectives/summary.h"

namespace samestep {
namespace {

constexpr double kDeviationEpsilon = 1e-6;
constexpr double kDeviationFloor = 1e-4;  // Reinforce++'s.
// NeMo RL fixes these for the KL in the reward, whatever loss_fn's clamps are.
constexpr double kRewardKlInputClamp = 20;
constexpr double kRewardKlOutputClamp = 10;

// A scored sample, and its tokens' advantages before they are clipped and rounded.
struct Estimate {
  Sample* sample = nullptr;
  std::vector<double> values;
};

// A power of two, so that dividing by it is exact. In this unit, no sum of squares overflows.
double unit_for(const Summary& values) {
  return std::scalbn(1.0, std::ilogb(std::max({1.0, values.max(), -values.min()})));
}

// The divisor of an advantage. The leave-one-out deviation can be arbitrarily small, so as it falls
// below half of the group's, the range takes over. That bounds advantages by 2 sqrt(n), and changes
// nothing for 0/1 rewards.
double spread_of(double others_deviation, double group_deviation, double range, double epsilon) {
  const double shortfall =
      2 * others_deviation < group_deviation ? 1 - 2 * others_deviation / group_deviation : 0;
  return others_deviation + std::max(range * shortfall, epsilon);
}

// For each of one group's rewards.
std::vector<double> relative_rewards(std::vector<double> rewards, const AdvantageConfig& config) {
  const bool is_grpo = config.estimator != Estimator::kReinforcePlusPlus;
  if (!is_grpo && !config.minus_baseline) return rewards;
  const double unit = unit_for(Summary(rewards));
  for (double& reward : rewards) reward /= unit;
  const Summary group(rewards);
  std::vector<double> relative(rewards.size());
  if (group.is_constant()) return relative;

  const double deviation = deviation_of(rewards);
  for (int64_t i = 0; i < std::ssize(rewards); ++i) {
    std::vector<double> baseline = rewards;
    if (is_grpo && config.use_leave_one_out_baseline) baseline.erase(baseline.begin() + i);
    const double excess = rewards[i] - Summary(baseline).mean();
    relative[i] = is_grpo && config.normalize_rewards
                      ? excess / spread_of(deviation_of(baseline), deviation,
                                           group.max() - group.min(), kDeviationEpsilon / unit)
                      : excess * unit;
  }
  return relative;
}

// A reward that has no functions is its own one.
std::vector<FunctionScore> terms_of(const Sample& sample) {
  return sample.function_scores.empty() ? std::vector<FunctionScore>{{"", sample.reward}}
                                        : sample.function_scores;
}

// GDPO's weight for each function of the step.
std::map<std::string, double> weights_by_function(std::span<const Group> groups,
                                                  const std::vector<double>& stated) {
  std::map<std::string, double> weights;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      if (!sample.score) continue;
      for (const FunctionScore& term : terms_of(sample)) weights[term.name] = term.weight;
    }
  }
  if (stated.empty() || weights.empty()) return weights;
  if (stated.size() != weights.size()) {
    throw RunError("grpo.adv_estimator.reward_weights has ", stated.size(), " weights, but ",
                   weights.size(),
                   " reward functions scored this step. Weight them in env instead");
  }
  for (auto next = stated.begin(); auto& [name, weight] : weights) weight = *next++;
  return weights;
}

// For each scored sample. A function that passed over a sample leaves it out of its baseline.
std::vector<double> decoupled_rewards(const Group& group,
                                      const std::map<std::string, double>& weights,
                                      const AdvantageConfig& config) {
  std::map<std::string, std::pair<std::vector<size_t>, std::vector<double>>> by_function;
  std::vector<double> sums;
  for (const Sample& sample : group.samples) {
    if (!sample.score) continue;
    for (const FunctionScore& term : terms_of(sample)) {
      by_function[term.name].first.push_back(sums.size());
      by_function[term.name].second.push_back(term.value);
    }
    sums.push_back(0);
  }
  for (const auto& [name, scored] : by_function) {
    const std::vector<double> relative = relative_rewards(scored.second, config);
    for (size_t i = 0; i < relative.size(); ++i)
      sums[scored.first[i]] += weights.at(name) * relative[i];
  }
  return sums;
}

// Over the samples, each counting once whatever its length.
void standardise(std::vector<double>& values) {
  const double unit = unit_for(Summary(values));
  for (double& value : values) value /= unit;
  const double mean = Summary(values).mean();
  const double deviation = deviation_of(values);
  for (double& value : values) value = deviation > 0 ? (value - mean) / deviation : 0;
}

// For each scored sample. One that failures have left alone has nothing to be compared with.
std::vector<double> group_advantages(const Group& group, const AdvantageConfig& config) {
  const std::vector<double> rewards = scored_rewards(group);
  if (!config.custom) return relative_rewards(rewards, config);
  if (rewards.size() < std::min<size_t>(group.samples.size(), 2))
    return std::vector<double>(rewards.size());
  return config.custom(rewards);
}

// For each scored sample of the step.
std::vector<double> sample_advantages(std::span<const Group> groups,
                                      const AdvantageConfig& config) {
  const bool is_gdpo = config.estimator == Estimator::kGdpo;
  const auto weights =
      weights_by_function(groups.first(is_gdpo ? groups.size() : 0), config.reward_weights);
  std::vector<double> values;
  for (const Group& group : groups) {
    std::ranges::copy(
        is_gdpo ? decoupled_rewards(group, weights, config) : group_advantages(group, config),
        std::back_inserter(values));
  }
  if (is_gdpo) standardise(values);
  return values;
}

// The old logprobs may not exist yet, in which case the run is on-policy and none is -inf.
bool is_valid(const Sample& sample, size_t token) {
  return sample.counts_in_loss() &&
         (sample.old_logprobs.empty() || !outside_filter(sample.old_logprobs[token]));
}

void subtract_kl(Estimate& estimate, const LossConfig& loss) {
  const Sample& sample = *estimate.sample;
  if (!sample.counts_in_loss()) return;
  const size_t length = estimate.values.size();
  if (sample.old_logprobs.size() != length || sample.reference_logprobs.size() != length) {
    throw RunError("use_kl_in_reward needs old and reference logprobs before the advantages");
  }
  for (size_t token = 0; token < length; ++token) {
    const double d = double{sample.reference_logprobs[token]} - sample.old_logprobs[token];
    const double kl = kl_estimate(loss.reference_policy_kl_type,
                                  std::clamp(d, -kRewardKlInputClamp, kRewardKlInputClamp));
    estimate.values[token] -= loss.reference_policy_kl_penalty *
                              std::clamp(kl, -kRewardKlOutputClamp, kRewardKlOutputClamp);
  }
}

void follow_teacher(Estimate& estimate) {
  const Sample& sample = *estimate.sample;
  for (size_t token = 0; token < estimate.values.size(); ++token) {
    estimate.values[token] = is_valid(sample, token) ? double{sample.teacher_logprobs.at(token)} -
                                                           sample.old_logprobs.at(token)
                                                     : 0;
  }
}

std::vector<double> valid_values(std::span<const Estimate> estimates) {
  std::vector<double> valid;
  for (const auto& [sample, values] : estimates) {
    for (size_t token = 0; token < values.size(); ++token) {
      if (is_valid(*sample, token)) valid.push_back(values[token]);
    }
  }
  return valid;
}

void whiten(std::span<Estimate> estimates) {
  std::vector<double> valid = valid_values(estimates);
  const double unit = unit_for(Summary(valid));
  for (double& value : valid) value /= unit;
  const double mean = Summary(valid).mean();
  Summary squares;
  for (const double value : valid) squares.add((value - mean) * (value - mean));
  const double deviation = std::max(std::sqrt(squares.mean()), kDeviationFloor / unit);
  // No valid token can exceed this bound, but a masked one, which the deviation leaves out, could.
  const double bound = std::sqrt(static_cast<double>(valid.size()));
  for (Estimate& estimate : estimates) {
    for (double& value : estimate.values)
      value = std::clamp((value / unit - mean) / deviation, -bound, bound);
  }
}

void override_flagged_turns(Estimate& estimate, const AdvantageConfig& config) {
  auto next = estimate.values.begin();
  for (const Turn& turn : estimate.sample->turns) {
    std::optional<double> value =
        turn.invalid_tool_call ? config.invalid_tool_call_advantage : std::nullopt;
    if (!value && turn.malformed_thinking) value = config.malformed_thinking_advantage;
    if (value) std::fill_n(next, turn.end - turn.begin, *value);
    next += turn.end - turn.begin;
  }
}

float clipped(double advantage, const AdvantageConfig& config) {
  if (config.advantage_clip_low) advantage = std::max(advantage, *config.advantage_clip_low);
  if (config.advantage_clip_high) advantage = std::min(advantage, *config.advantage_clip_high);
  return static_cast<float>(advantage);
}

}  // namespace

void assign_advantages(std::span<Group> groups, const AdvantageConfig& config,
                       const LossConfig& loss) {
  std::vector<Estimate> estimates;
  const std::vector<double> by_sample = sample_advantages(groups, config);
  for (auto next = by_sample.begin(); Group& group : groups) {
    for (Sample& sample : group.samples) {
      if (sample.score)
        estimates.push_back({&sample, std::vector(sample.sampler_logprobs.size(), *next++)});
    }
  }

  if (config.estimator == Estimator::kReinforcePlusPlus) {
    if (loss.use_kl_in_reward && loss.needs_reference()) {
      for (Estimate& estimate : estimates) subtract_kl(estimate, loss);
    }
    whiten(estimates);
  }
  if (config.estimator == Estimator::kOpd) std::ranges::for_each(estimates, follow_teacher);
  for (Estimate& estimate : estimates) override_flagged_turns(estimate, config);

  for (Group& group : groups) {
    for (Sample& sample : group.samples)
      sample.advantages.assign(sample.sampler_logprobs.size(), 0);
  }
  for (const auto& [sample, values] : estimates) {
    std::ranges::transform(values, sample->advantages.begin(),
                           [&](double value) { return clipped(value, config); });
  }
}

Metrics advantage_metrics(std::span<const Group> groups) {
  Summary advantages;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      if (!sample.score) continue;
      for (const float advantage : sample.advantages) advantages.add(advantage);
    }
  }
  return {
      {"train/advantages/mean", advantages.mean()},
      {"train/advantages/max", advantages.max()},
      {"train/advantages/min", advantages.min()},
  };
}

}  // namespace samestep
