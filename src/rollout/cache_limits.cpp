#include "rollout/cache_limits.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace samestep {
namespace {

// What a sequence may hold of so many tokens, with the gaps in its pages.
int64_t with_gaps(const SamplerLimits& limits, int64_t tokens) {
  return std::min(tokens, limits.max_sequence_tokens) + 3 * limits.rounded_page_tokens();
}

// The tokens that layers with a window get for each that the others do. Short samples want as many,
// and long ones far fewer. This loses the same share of room at either end, and under half.
double window_ratio(const SamplerLimits& limits, const CacheCosts& costs) {
  if (costs.window == 0) return 0;
  const double kept = static_cast<double>(with_gaps(limits, costs.window)) /
                      with_gaps(limits, limits.max_sequence_tokens);
  return (costs.token + kept * costs.window_token) / (costs.token + costs.window_token);
}

}  // namespace

CacheCosts::CacheCosts(const Architecture& model, const Place& place, Precision precision) {
  for (const Block& block : model.blocks) {
    const auto [keys_and_values, state_values] = block.layer->cache_entry(place);
    state += state_values * bytes_per_value(Precision::kFloat32);
    if (!keys_and_values || block.cache_owner) continue;
    const int64_t own = keys_and_values->window;
    (own > 0 ? window_token : token) +=
        keys_and_values->stored_width() * bytes_per_value(precision);
    if (own > 0 && window > 0 && own != window) throw std::logic_error("A model has two windows.");
    window = std::max(window, own);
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
  const double ratio = window_ratio(limits, costs);
  const int64_t sequences = limits.max_batch_sequences;
  if (!limits.cache_tokens) {
    const auto bytes = static_cast<int64_t>(std::ceil(costs.token + ratio * costs.window_token));
    limits.cache_tokens = std::min(sequences * with_gaps(limits, limits.max_sequence_tokens),
                                   room_for(std::max<int64_t>(bytes, 1)));
  }
  limits.window_tokens =
      std::min<int64_t>(std::llround(ratio * static_cast<double>(*limits.cache_tokens)),
                        sequences * with_gaps(limits, costs.window) + limits.max_batch_tokens);
  return limits;
}

}  // namespace samestep
