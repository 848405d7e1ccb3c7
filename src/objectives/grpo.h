#pragma once

#include <memory>
#include <optional>

#include "objectives/advantages.h"
#include "objectives/objective.h"

namespace samestep {

struct GrpoConfig {
  LossConfig loss;
  AdvantageConfig advantages;
  std::optional<double> seq_logprob_error_threshold;
  bool overlong_filtering = false;

  SAMESTEP_RECIPE_KEYS(seq_logprob_error_threshold, overlong_filtering)
};

// The clipped policy gradient on advantages within a group, with its variants: DAPO, GSPO, CISPO,
// Dr. GRPO, Reinforce++, GDPO, a teacher's logprobs as the advantage, and a user's own functions.
std::unique_ptr<Objective> make_grpo(const GrpoConfig& config);

}  // namespace samestep
