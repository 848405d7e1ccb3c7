#include "rl/advantages.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "core/error.h"
#include "rl/filter.h"
#include "rl/kl.h"
#include "rl/summary.h"

namespace samestep {
namespace {

constexpr double kDeviationEpsilon = 1e-6;
constexpr double kVarianceFloor = 1e-8;
// NeMo RL fixes these for the KL in the reward, whatever loss_fn's clamps are.
constexpr double kRewardKlInputClamp = 20;
constexpr double kRewardKlOutputClamp = 10;

// A scored sample, and its tokens' advantages before they are clipped and rounded.
struct Estimate {
  Sample* sample = nullptr;
  std::vector<double> values;
};

// The scored samples of each distinct prompt, or of each group that stands alone.
auto merge_by_prompt(std::span<Group> groups) {
  std::map<std::pair<int64_t, Tokens>, std::vector<Sample*>> merged;
  for (Group& group : groups) {
    const std::pair<int64_t, Tokens> key{group.stands_alone ? &group - groups.data() : -1,
                                         group.prompt};
    for (Sample& sample : group.samples) {
      if (sample.score) merged[key].push_back(&sample);
    }
  }
  return merged;
}

struct Baseline {
  double mean = 0;
  double deviation = 0;
};

// Two passes: the mean square less the squared mean leaves noise that passes for variance.
Baseline baseline_of(std::span<Sample* const> group, const Sample* left_out) {
  Summary rewards;
  for (const Sample* sample : group) {
    if (sample != left_out) rewards.add(sample->reward);
  }
  const double mean = rewards.mean();
  if (rewards.is_constant()) return {mean, 0};

  double squares = 0;
  for (const Sample* sample : group) {
    if (sample != left_out) squares += (sample->reward - mean) * (sample->reward - mean);
  }
  return {mean, std::sqrt(squares / static_cast<double>(rewards.count() - 1))};
}

double relative_reward(const Sample& sample, std::span<Sample* const> group,
                       const AdvantageConfig& config) {
  if (config.estimator == Estimator::kReinforcePlusPlus) {
    return sample.reward - (config.minus_baseline ? baseline_of(group, nullptr).mean : 0);
  }
  if (group.size() == 1) return 0;
  const auto [mean, deviation] =
      baseline_of(group, config.use_leave_one_out_baseline ? &sample : nullptr);
  const bool normalize = config.normalize_rewards && deviation > 0;
  return (sample.reward - mean) / (normalize ? deviation + kDeviationEpsilon : 1);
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

// The mean of transform(value) over the valid tokens.
template <class Transform>
double valid_mean(std::span<const Estimate> estimates, Transform transform) {
  Summary summary;
  for (const auto& [sample, values] : estimates) {
    for (size_t token = 0; token < values.size(); ++token) {
      if (is_valid(*sample, token)) summary.add(transform(values[token]));
    }
  }
  return summary.mean();
}

void whiten(std::span<Estimate> estimates) {
  const double mean = valid_mean(estimates, [](double x) { return x; });
  const double variance = valid_mean(estimates, [&](double x) { return (x - mean) * (x - mean); });
  const double deviation = std::sqrt(std::max(variance, kVarianceFloor));
  for (Estimate& estimate : estimates) {
    for (double& value : estimate.values) value = (value - mean) / deviation;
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
  for (const auto& [prompt, group] : merge_by_prompt(groups)) {
    for (Sample* sample : group) {
      const double advantage = relative_reward(*sample, group, config);
      estimates.push_back({sample, std::vector(sample->sampler_logprobs.size(), advantage)});
    }
  }

  if (config.estimator == Estimator::kReinforcePlusPlus) {
    if (loss.use_kl_in_reward && loss.needs_reference()) {
      for (Estimate& estimate : estimates) subtract_kl(estimate, loss);
    }
    whiten(estimates);
  }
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
