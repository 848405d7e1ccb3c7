#pragma once

#include <cstdint>
#include <vector>

namespace samestep {

constexpr int64_t kNoState = -1;

// Consecutive rows of a batch that hang together for a recurrent layer: a trunk, then the branches
// that each go on from the trunk's last state. In training these are a prompt and its samples. In
// the sampler there is only a trunk, whose state comes from one slot of a store and goes to one.
struct Lineage {
  int64_t row = 0;
  int64_t trunk_rows = 0;
  int64_t from_slot = kNoState;  // Without one the state starts at zero.
  int64_t to_slot = kNoState;    // May be from_slot, but no slot that another lineage reads.
  std::vector<int64_t> branch_rows = {};

  bool operator==(const Lineage&) const = default;
};

using RecurrentLayout = std::vector<Lineage>;

// A Mamba-2 layer. A row of its projection holds the gate z, then the convolution's channels (x, B
// and C), then a time step for each head. Heads share B and C in groups.
struct MambaShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t groups = 0;
  int64_t state = 0;
  int64_t taps = 0;  // Of the convolution.

  int64_t inner() const { return heads * head_dim; }
  int64_t channels() const { return inner() + 2 * groups * state; }
  int64_t width() const { return inner() + channels() + heads; }

  // A slot of the store is the convolution's window, [taps - 1, channels], oldest row first, then
  // the scan's state, [heads, head_dim, state]. Both are FP32.
  int64_t window_values() const { return (taps - 1) * channels(); }
  int64_t slot_values() const { return window_values() + inner() * state; }
};

}  // namespace samestep
