#pragma once

#include <cstdint>

#include "commands/plan/job.h"
#include "commands/plan/shares.h"

namespace samestep {

// A sampler's cache and its largest pass, as it would size them.
struct CachePlan {
  int64_t tokens = 0;
  int64_t kv_bytes = 0;
  int64_t state_bytes = 0;
  int64_t least_bytes = 0;  // With room for one sequence, below which it cannot go.
  PassSize pass;
};

// `taken_bytes` is what else a device holds by then. A host commits only the pages that are
// written, so there the cache is no larger than a step's samples.
CachePlan plan_cache(const Job& job, const RankState& sampler, int64_t taken_bytes);

}  // namespace samestep
