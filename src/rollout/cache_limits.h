// How a sampler sizes its cache to fit the memory. The planner calls the same functions.
#pragma once

#include <cstdint>
#include <functional>

#include "core/precision.h"
#include "model/architecture.h"
#include "rollout/request.h"

namespace samestep {

// In bytes, over all layers, on one rank.
struct CacheCosts {
  CacheCosts(const Architecture& model, const Place& place, Precision precision);

  int64_t token = 0;         // In the layers that see a whole context.
  int64_t window_token = 0;  // In the others.
  int64_t window = 0;        // How many tokens those see.
  int64_t state = 0;         // 0 without recurrent layers.
};

// The budget for keys and values. Recurrent states may take 1.5 times as much besides. The two get
// 1/8 and about 1/5 of a host's memory, or together 3/4 of a device's free memory.
int64_t host_cache_budget(int64_t memory, int64_t ranks_on_host);
int64_t device_cache_budget(int64_t free, const CacheCosts& costs);

// The largest automatic cache that still leaves a device room for a pass of this size.
inline int64_t device_cache_beside(int64_t pass_bytes) { return 3 * pass_bytes; }

// Sets window_tokens, and cache_tokens if that is unset, and lowers max_batch_sequences if their
// states need it. `room_for` says how many things of some size the budget holds.
SamplerLimits within_memory(SamplerLimits limits, const CacheCosts& costs,
                            const std::function<int64_t(int64_t bytes_each)>& room_for);

}  // namespace samestep
