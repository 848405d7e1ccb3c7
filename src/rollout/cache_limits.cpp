#include "rollout/cache_limits.h"

#include <algorithm>

namespace samestep {

CacheCosts::CacheCosts(const Architecture& model, const Place& place, Precision precision) {
  for (const Block& block : model.blocks) {
    const auto [keys_and_values, state_values] = block.layer->cache_entry(place);
    if (keys_and_values) token += 2 * keys_and_values->kv_width() * bytes_per_value(precision);
    state += state_values * bytes_per_value(Precision::kFloat32);
  }
}

int64_t host_cache_budget(int64_t memory, int64_t ranks_on_host) {
  return memory / 8 / ranks_on_host;
}

int64_t device_cache_budget(int64_t free, const CacheCosts& costs) {
  const int64_t room = std::max<int64_t>(free, 0) * 3 / 4;
  return costs.state > 0 ? room * 2 / 5 : room;
}

SamplerLimits within_memory(SamplerLimits limits, const CacheCosts& costs,
                            const std::function<int64_t(int64_t bytes_each)>& room_for) {
  if (costs.state > 0) {  // Each sequence of a batch needs 2.5 state slots.
    limits.max_batch_sequences =
        std::clamp<int64_t>(room_for(costs.state) * 3 / 5, 1, limits.max_batch_sequences);
  }
  if (limits.cache_tokens) return limits;
  const int64_t full_batch =
      limits.max_batch_sequences * (limits.max_sequence_tokens + 3 * limits.rounded_page_tokens());
  limits.cache_tokens = std::min(full_batch, room_for(std::max<int64_t>(costs.token, 1)));
  return limits;
}

}  // namespace samestep
