#include "objectives/objective.h"

#include <algorithm>
#include <map>
#include <string>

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
  has_gradient |= other.has_gradient;
  for (size_t i = 0; i < statistics.size(); ++i) statistics[i] += other.statistics[i];
  return *this;
}

double LossTotals::denominator(bool token_level) const {
  return static_cast<double>(token_level ? tokens : samples) + kDenominatorEpsilon;
}

Metrics LossTotals::metrics(bool token_level) const {
  return {{"train/loss", loss / denominator(token_level)},
          {kValidSamples, static_cast<double>(samples)},
          {kValidSequences, static_cast<double>(samples)},
          {kValidTokens, static_cast<double>(tokens)},
          {kTokensOutsideFilter, static_cast<double>(tokens_outside_filter)}};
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
