#include "rl/evaluation.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "rl/summary.h"

namespace samestep {
namespace {

// Of one group.
struct Tally {
  explicit Tally(const Group& group) {
    for (const Sample& sample : group.samples) {
      lengths.add(static_cast<double>(sample.policy_tokens()));
      truncated.add(sample.finish == Finish::kLength ? 1 : 0);
      is_trained |= sample.counts_in_loss();
      if (!sample.score) continue;
      scores.add(*sample.score);
      rewards.add(sample.reward);
      passed += *sample.score > 0 ? 1 : 0;
    }
  }

  Summary scores, rewards, lengths, truncated;
  int64_t passed = 0;
  bool is_trained = false;
};

// `value_of` gives nothing for a prompt that does not count.
template <class ValueOf>
PromptMean mean_over(std::span<const Tally> tallies, const ValueOf& value_of) {
  std::vector<double> values;
  Summary summary;
  for (const Tally& tally : tallies) {
    if (const std::optional<double> value = value_of(tally))
      summary.add(values.emplace_back(*value));
  }
  PromptMean result{summary.count(), std::nullopt, std::nullopt};
  if (result.prompts > 0) result.mean = summary.mean();
  if (result.prompts < 2) return result;
  double squares = 0;
  for (const double value : values) squares += (value - summary.mean()) * (value - summary.mean());
  const auto count = static_cast<double>(result.prompts);
  result.standard_error = std::sqrt(squares / (count - 1) / count);
  return result;
}

PromptMean mean_of_means(std::span<const Tally> tallies, Summary Tally::* part) {
  return mean_over(tallies, [&](const Tally& tally) {
    return (tally.*part).count() > 0 ? std::optional((tally.*part).mean()) : std::nullopt;
  });
}

PromptMean mean_pass_at(std::span<const Tally> tallies, int64_t k) {
  return mean_over(tallies, [&](const Tally& tally) {
    const int64_t scored = tally.scores.count();
    return scored >= k ? std::optional(pass_at_k(scored, tally.passed, k)) : std::nullopt;
  });
}

}  // namespace

// 1 - C(samples - passed, k) / C(samples, k), as a product that cannot overflow.
double pass_at_k(int64_t samples, int64_t passed, int64_t k) {
  const int64_t failed = samples - passed;
  if (failed < k) return 1;
  double all_fail = 1;
  for (int64_t drawn = 0; drawn < k; ++drawn)
    all_fail *= static_cast<double>(failed - drawn) / static_cast<double>(samples - drawn);
  return 1 - all_fail;
}

Evaluation evaluate_groups(std::span<const Group> groups) {
  const std::vector<Tally> tallies(groups.begin(), groups.end());
  Evaluation result;
  result.prompts = std::ssize(groups);
  int64_t group_size = 0;
  for (const Tally& tally : tallies) {
    group_size = std::max(group_size, tally.lengths.count());
    result.samples += tally.lengths.count();
    result.unscored_samples += tally.lengths.count() - tally.scores.count();
  }
  for (int64_t power = 1; power < 2 * group_size; power *= 2) {
    const int64_t k = std::min(power, group_size);
    result.pass_at_k[k] = mean_pass_at(tallies, k);
  }
  result.score = mean_of_means(tallies, &Tally::scores);
  result.length = mean_of_means(tallies, &Tally::lengths);
  result.truncation_rate = mean_of_means(tallies, &Tally::truncated);
  result.groups_with_gradient = mean_over(tallies, [](const Tally& tally) {
    return tally.is_trained && !tally.rewards.is_constant() ? 1.0 : 0.0;
  });
  return result;
}

std::optional<std::string> explain_equal_rewards(std::span<const Group> groups) {
  Summary rewards;
  Summary truncated;
  for (const Group& group : groups) {
    const Tally tally(group);
    if (!tally.rewards.is_constant()) return std::nullopt;
    rewards += tally.rewards;
    truncated += tally.truncated;
  }
  if (rewards.count() == 0) return std::nullopt;  // Unscored samples have their own notice.
  if (truncated.count() == std::ssize(groups))
    return "A group has one sample. Raise grpo.num_generations_per_prompt";
  return concat(
      rewards.is_constant() ? concat("Every reward was ", rewards.max(), ". ") : "",
      truncated.mean() > 0.5
          ? "Most samples were cut short, so try a higher policy.generation.max_new_tokens. "
          : "",
      "Check the reward against rollouts.jsonl, use prompts of middling difficulty, or raise "
      "grpo.num_generations_per_prompt or policy.generation.temperature");
}

}  // namespace samestep
