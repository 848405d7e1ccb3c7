#include "objectives/evaluation.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "core/error.h"
#include "objectives/summary.h"

namespace samestep {
namespace {

// Of one group.
struct Tally {
  explicit Tally(const Group& group) {
    for (const Sample& sample : group.samples) {
      lengths.add(static_cast<double>(sample.policy_tokens()));
      truncated.add(sample.finish == Finish::kLength ? 1 : 0);
      is_trained |= sample.counts_in_loss();
      if (sample.score) rewards.add(sample.reward);
    }
  }

  Summary rewards, lengths, truncated;
  bool is_trained = false;
};

// `value_of` gives nothing for a prompt that does not count.
template <class Prompts, class ValueOf>
PromptMean mean_over(const Prompts& prompts, const ValueOf& value_of) {
  std::vector<double> values;
  for (const auto& prompt : prompts) {
    if (const std::optional<double> value = value_of(prompt)) values.push_back(*value);
  }
  PromptMean result{std::ssize(values), std::nullopt, std::nullopt};
  if (result.prompts > 0) result.mean = Summary(values).mean();
  if (result.prompts > 1)
    result.standard_error = deviation_of(values) / std::sqrt(static_cast<double>(result.prompts));
  return result;
}

PromptMean mean_of_means(std::span<const Tally> tallies, Summary Tally::* part) {
  return mean_over(tallies, [&](const Tally& tally) {
    return (tally.*part).count() > 0 ? std::optional((tally.*part).mean()) : std::nullopt;
  });
}

using ScoresByPrompt = std::vector<std::vector<double>>;

// Whether scores are pass or fail, such as 1 and 0, or 1 and -1. Partial credit is neither.
bool are_pass_or_fail(const ScoresByPrompt& prompts) {
  std::set<double> passes, fails;
  for (const std::vector<double>& scores : prompts) {
    for (const double score : scores) {
      if (score != std::round(score)) return false;
      (score > 0 ? passes : fails).insert(score);
    }
  }
  if (fails.empty() && passes != std::set{1.0}) return false;  // Such as a length at its limit.
  return passes.size() <= 1 && fails.size() <= 1;
}

// A sum of functions has no pass mark, and a function with a negative weight marks what is bad.
bool totals_are_pass_or_fail(std::span<const Group> groups) {
  std::vector<double> unweighted;
  for (const Group& group : groups) {
    for (const Sample& sample : group.samples) {
      if (!sample.score) continue;
      const std::vector<FunctionScore>& terms = sample.function_scores;
      unweighted.push_back(terms.empty() ? *sample.score : terms[0].value);
      if (terms.size() > 1 || (unweighted.back() > 0) != (*sample.score > 0)) return false;
    }
  }
  return are_pass_or_fail({unweighted});
}

ScoreSummary summarize(const ScoresByPrompt& prompts, bool has_passes, int64_t group_size) {
  ScoreSummary summary;
  summary.score = mean_over(prompts, [](const std::vector<double>& scores) {
    return scores.empty() ? std::nullopt : std::optional(Summary(scores).mean());
  });
  for (int64_t power = 1; has_passes && power < 2 * group_size; power *= 2) {
    const int64_t k = std::min(power, group_size);
    summary.pass_at_k[k] = mean_over(prompts, [&](const std::vector<double>& scores) {
      const int64_t scored = std::ssize(scores);
      const int64_t passed = std::ranges::count_if(scores, [](double score) { return score > 0; });
      return scored >= k ? std::optional(pass_at_k(scored, passed, k)) : std::nullopt;
    });
  }
  return summary;
}

void summarize_scores(std::span<const Group> groups, int64_t group_size,
                      const std::optional<std::string>& success, Evaluation& result) {
  ScoresByPrompt totals(groups.size());
  std::map<std::string, ScoresByPrompt> by_function;
  for (size_t prompt = 0; prompt < groups.size(); ++prompt) {
    for (const Sample& sample : groups[prompt].samples) {
      if (sample.score) totals[prompt].push_back(*sample.score);
      for (const auto& [name, value, weight] : sample.function_scores)
        by_function.try_emplace(name, groups.size()).first->second[prompt].push_back(value);
    }
  }
  static_cast<ScoreSummary&>(result) =
      summarize(totals, totals_are_pass_or_fail(groups), group_size);
  for (const auto& [name, scores] : by_function)
    result.functions[name] =
        summarize(scores, name == success || are_pass_or_fail(scores), group_size);
  if (success) result.pass_at_k = result.functions[*success].pass_at_k;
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

Evaluation evaluate_groups(std::span<const Group> groups,
                           const std::optional<std::string>& success) {
  const std::vector<Tally> tallies(groups.begin(), groups.end());
  Evaluation result;
  result.prompts = std::ssize(groups);
  int64_t group_size = 0;
  for (const Tally& tally : tallies) {
    group_size = std::max(group_size, tally.lengths.count());
    result.samples += tally.lengths.count();
    result.unscored_samples += tally.lengths.count() - tally.rewards.count();
  }
  summarize_scores(groups, group_size, success, result);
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
