#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "objectives/sample.h"

// How well a policy does on some prompts, and whether training could learn from them.
namespace samestep {

// A mean over prompts. A prompt's samples are not independent, so the error is over prompts too.
struct PromptMean {
  int64_t prompts = 0;
  std::optional<double> mean;            // Needs one prompt.
  std::optional<double> standard_error;  // Needs two.
};

struct ScoreSummary {
  PromptMean score;
  // For the powers of two below the group size, and for that. A prompt counts only if k of its
  // samples were scored. Empty unless the scores say which samples pass.
  std::map<int64_t, PromptMean> pass_at_k;
};

// Its own summary is of the samples' whole scores.
struct Evaluation : ScoreSummary {
  int64_t prompts = 0;
  int64_t samples = 0;
  int64_t unscored_samples = 0;
  std::map<std::string, ScoreSummary> functions;  // Before their weights.
  PromptMean length;                              // In the policy's tokens.
  PromptMean truncation_rate;
  PromptMean groups_with_gradient;
};

// The chance that k samples, drawn from these without replacement, include one that passes. It is
// an unbiased estimate of the chance that k new ones would.
double pass_at_k(int64_t samples, int64_t passed, int64_t k);

// The groups have their rewards, and the masks that training would give them. If `success` names
// a reward function, a sample passes where that gave it more than 0.
Evaluation evaluate_groups(std::span<const Group> groups,
                           const std::optional<std::string>& success = {});

// If no group's rewards differ: what they were, and what to try.
std::optional<std::string> explain_equal_rewards(std::span<const Group> groups);

}  // namespace samestep
