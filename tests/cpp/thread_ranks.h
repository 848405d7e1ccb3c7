#pragma once

#include <cstdint>
#include <functional>

#include "parallel/cluster.h"

namespace samestep {

struct CollectiveCalls {
  int64_t all_to_all = 0;
  int64_t all_gather = 0;
  int64_t reduce_scatter = 0;

  int64_t total() const { return all_to_all + all_gather + reduce_scatter; }
};

// Those that this thread's rank has made since it last asked.
CollectiveCalls take_collective_calls();

// While a thread has a recorder, its collectives are handed to it and not run. As with NCCL, one
// that is replayed meets only others that are.
void record_collectives(void (*recorder)(std::function<void()> replay));

// Runs each rank on a thread of its own, where a sanitizer sees them all, and rank 0 on the
// caller's. Throws what the first rank to fail threw.
void run_ranks_as_threads(int64_t ranks, const std::function<void(Cluster)>& run_rank);

}  // namespace samestep
