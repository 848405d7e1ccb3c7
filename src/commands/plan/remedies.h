#pragma once

#include <string>
#include <vector>

#include "commands/plan/fit.h"
#include "commands/plan/job.h"

namespace samestep {

struct Remedy {
  std::vector<std::string> overrides;  // As on the command line.
  std::string note;                    // What they cost.
  Needs needs;                         // Predicted with them.
  bool is_mild;                        // It trains the same, on the same ranks.
};

// Finds ways to make a job fit under any routing. If none is mild, mild ones that need even routing
// come first. The job's memory must be known.
std::vector<Remedy> find_remedies(const Job& job);

}  // namespace samestep
