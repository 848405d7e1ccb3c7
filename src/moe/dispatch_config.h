#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace samestep {

enum class DispatcherKind : uint8_t { kAllToAll, kHybridEp };

struct DispatchConfig {
  DispatcherKind kind = DispatcherKind::kAllToAll;
  std::optional<int64_t> chunk_tokens = {};  // A rank's tokens in one HybridEP message.
  bool is_open = false;                      // The planner may choose another kind.

  // Whether sizes are independent of the routing, so that the host never waits for it.
  bool has_fixed_messages() const { return kind == DispatcherKind::kHybridEp; }

  // By default the experts take so many rows at once, which is enough for large products.
  int64_t chunk_tokens_among(int64_t ranks) const {
    return chunk_tokens.value_or(std::max<int64_t>(32768 / ranks, 1));
  }
};

// What a dispatcher has sent to other ranks, out and back, forward and backward.
struct Traffic {
  int64_t rows = 0;
  int64_t cross_domain_rows = 0;
  int64_t cross_domain_bytes = 0;  // Routing data included.
  int64_t buffer_bytes = 0;        // The peak memory of its message buffers.

  Traffic operator+(const Traffic& other) const {
    return {rows + other.rows, cross_domain_rows + other.cross_domain_rows,
            cross_domain_bytes + other.cross_domain_bytes,
            std::max(buffer_bytes, other.buffer_bytes)};
  }
};

}  // namespace samestep
