#pragma once

#include <cstdint>
#include <vector>

namespace samestep {

constexpr int64_t kNoState = -1;

// Consecutive rows of a batch as a recurrent layer sees them: a shared prefix (the trunk), then
// branches that each continue from the trunk's last state. In training these are a prompt and its
// samples. The sampler has only a trunk, whose state is read from one slot and written to one.
struct SequenceTree {
  int64_t row = 0;
  int64_t trunk_rows = 0;
  int64_t from_slot = kNoState;  // Without one the state starts at zero.
  int64_t to_slot = kNoState;    // May be from_slot, but no slot that another tree reads.
  std::vector<int64_t> branch_rows = {};

  bool operator==(const SequenceTree&) const = default;
};

using RecurrentLayout = std::vector<SequenceTree>;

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
