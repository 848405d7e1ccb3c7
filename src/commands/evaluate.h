#pragma once

#include "config/run_config.h"
#include "objectives/evaluation.h"
#include "run/edge.h"

namespace samestep {

struct EvaluationOutcome {
  Evaluation evaluation;  // Empty if a signal stopped it.
  std::vector<Group> groups;
  int signal = 0;
};

// Samples and scores groups as training would, from the validation prompts or else the first that
// training draws. It needs config.samples_only, as do the other ranks, which `follow` meanwhile.
EvaluationOutcome evaluate(RunConfig config, const Edge& edge,
                           const std::optional<std::string>& success = {});

}  // namespace samestep
