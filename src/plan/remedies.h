#pragma once

#include <string>
#include <vector>

#include "plan/fit.h"
#include "plan/job.h"

namespace samestep {

struct Remedy {
  std::vector<std::string> overrides;  // As on the command line.
  std::string note;                    // What they cost.
  Needs needs;                         // Predicted with them.
};

// Some ways to make a job fit, the mildest first. They withstand any routing, if any that is found
// does. The job's memory must be known.
std::vector<Remedy> find_remedies(const Job& job);

}  // namespace samestep
