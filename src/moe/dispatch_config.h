#pragma once

#include <algorithm>
#include <cstdint>

namespace samestep {

enum class DispatcherKind : uint8_t { kAllToAll, kHybridEp };

struct DispatchConfig {
  DispatcherKind kind = DispatcherKind::kAllToAll;
  int64_t chunk_tokens = 128;  // A rank's tokens in one HybridEP message.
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
