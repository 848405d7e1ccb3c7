// How loss.h's totals add up over samples, and its metrics over optimizer batches.

#include <algorithm>
#include <map>
#include <string>

#include "objectives/policy_loss.h"

namespace samestep {
namespace {

constexpr double kDenominatorEpsilon = 1e-8;

constexpr const char* kValidSamples = "train/num_valid_samples";
constexpr const char* kValidSequences = "train/global_valid_seqs";
constexpr const char* kValidTokens = "train/global_valid_toks";
constexpr const char* kTokensOutsideFilter = "train/tokens_outside_filter";

bool is_count(const std::string& name) {
  return name == kValidSamples || name == kValidSequences || name == kValidTokens ||
         name == kTokensOutsideFilter;
}

bool is_empty(const Metrics& update) {
  const auto tokens = update.find(kValidTokens);
  return tokens != update.end() && tokens->second == 0;
}

double combined(const std::string& name, const Summary& values) {
  if (is_count(name)) return values.sum();
  if (name.ends_with("_min")) return values.min();
  return name.ends_with("_max") ? values.max() : values.mean();
}

}  // namespace

LossTotals& LossTotals::operator+=(const LossTotals& other) {
  samples += other.samples;
  tokens += other.tokens;
  tokens_outside_filter += other.tokens_outside_filter;
  loss += other.loss;
  kl_penalty += other.kl_penalty;
  ratio += other.ratio;
  clamped_ratio += other.clamped_ratio;
  mult_prob_error += other.mult_prob_error;
  gen_kl_error += other.gen_kl_error;
  policy_kl_error += other.policy_kl_error;
  js_divergence_error += other.js_divergence_error;
  entropy += other.entropy;
  importance_weight += other.importance_weight;
  out_of_bounds += other.out_of_bounds;
  return *this;
}

double LossTotals::denominator(const LossConfig& config) const {
  return static_cast<double>(config.token_level_loss ? tokens : samples) + kDenominatorEpsilon;
}

Metrics LossTotals::metrics(const LossConfig& config) const {
  Metrics metrics{
      {"train/loss", loss / denominator(config)},
      {"train/kl_penalty", kl_penalty / denominator(config)},
      {"train/probs_ratio", ratio.mean()},
      {"train/probs_ratio_min", ratio.min()},
      {"train/probs_ratio_max", ratio.max()},
      {"train/probs_ratio_clamped", clamped_ratio.mean()},
      {"train/probs_ratio_clamped_min", clamped_ratio.min()},
      {"train/probs_ratio_clamped_max", clamped_ratio.max()},
      {"train/token_mult_prob_error", mult_prob_error.mean()},
      {"train/gen_kl_error", gen_kl_error.mean()},
      {"train/policy_kl_error", policy_kl_error.mean()},
      {"train/js_divergence_error", js_divergence_error.mean()},
      {"train/sampling_importance_ratio", importance_weight.mean()},
      {"train/approx_entropy", entropy.mean()},
      {kValidSamples, static_cast<double>(samples)},
      {kValidSequences, static_cast<double>(samples)},
      {kValidTokens, static_cast<double>(tokens)},
      {kTokensOutsideFilter, static_cast<double>(tokens_outside_filter)},
  };
  if (config.truncated_importance_sampling_type) {
    metrics["train/is_oob_ratio"] = out_of_bounds.mean();
  }
  return metrics;
}

Metrics combine_updates(std::span<const Metrics> updates) {
  const bool all_empty = std::ranges::all_of(updates, is_empty);
  std::map<std::string, Summary> summaries;
  for (const Metrics& update : updates) {
    const bool counts_only = is_empty(update) && !all_empty;
    for (const auto& [name, value] : update) {
      if (counts_only && !is_count(name)) continue;
      if (name == "train/grad_norm") summaries.erase(name);
      summaries[name].add(value);
    }
  }
  Metrics metrics;
  for (const auto& [name, values] : summaries) metrics[name] = combined(name, values);
  return metrics;
}

}  // namespace samestep
