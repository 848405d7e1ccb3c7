#pragma once

#include <cstdint>
#include <functional>

#include "parallel/cluster.h"

namespace samestep {

// Runs each rank on a thread of its own, where a sanitizer sees them all, and rank 0 on the
// caller's. Throws what the first rank to fail threw.
void run_ranks_as_threads(int64_t ranks, const std::function<void(Cluster)>& run_rank);

}  // namespace samestep
