// Whether a job fits in its memory.
#pragma once

#include <cstdint>
#include <string>

#include "commands/plan/job.h"
#include "commands/plan/memory.h"

namespace samestep {

// These count one card's memory, or on CPUs that of the fullest host.
struct Needs {
  int64_t least;    // However short the samples are.
  int64_t longest;  // At the longest lengths.
  int64_t skewed;   // And if routers send every token to one rank of each expert group.
};
Needs needs_of(const Job& job, const ClusterState& state);
// The job's memory must be known.
int64_t available_bytes(const Job& job);

enum class Fit : uint8_t { kUnknown, kFits, kNotIfSkewed, kNotAtLongest, kNo };

Fit judge(const Job& job, const Needs& needs);
// AllToAll's memory grows with the busiest rank's load. If the recipe leaves the choice open, and
// only HybridEP fits under any routing, this changes the job to it and returns true.
bool fall_back_to_hybrid_ep(Job& job, const ClusterState& state);
// For the user.
std::string describe(const Job& job, const Needs& needs);

}  // namespace samestep
