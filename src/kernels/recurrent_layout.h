#pragma once

#include <cmath>
#include <cstdint>
#include <numeric>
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

  int64_t end_row() const {
    return std::reduce(branch_rows.begin(), branch_rows.end(), row + trunk_rows);
  }
  bool operator==(const SequenceTree&) const = default;
};

using RecurrentLayout = std::vector<SequenceTree>;

// The causal depthwise convolution with which a recurrent layer begins. A slot of the layer's store
// holds its window, [taps - 1, channels], oldest row first, and then the state. Both are FP32.
struct ConvolutionShape {
  int64_t channels = 0;
  int64_t taps = 0;
  int64_t slot_values = 0;

  int64_t window_values() const { return (taps - 1) * channels; }
};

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

  // Its state is [heads, head_dim, state].
  int64_t window_values() const { return (taps - 1) * channels(); }
  int64_t slot_values() const { return window_values() + inner() * state; }
  ConvolutionShape convolution() const { return {channels(), taps, slot_values()}; }
};

// Gated DeltaNet. The convolution's channels are all queries, all keys and all values, and heads
// share a query and a key in groups. A row of gates has b for each head, then a. With q and k of
// unit length, q scaled, and a state S of [key_dim, value_dim] that each backend lays out as it
// likes:
//
//   write = sigmoid(b)        decay = exp(-exp(a_log) * softplus(a + dt_bias))
//   error = v - decay S^T k   S = decay S + write k error^T   out = S^T q
//
// Given the errors, backward needs no row's state. It makes three sweeps:
//  1. Backwards, carrying S's gradient, for the gradient of v.
//  2. The same on the transpose, for what k gets by writing.
//  3. Forwards, carrying S, for q, and for what k gets by reading.
// The gradient of log(decay) is the dot product of S with its own gradient. The third sweep keeps
// that as a running sum, which it restarts at marks of the second's, so that rounding cannot pile
// up.
struct DeltaShape {
  int64_t key_heads = 0;
  int64_t heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;

  int64_t group() const { return heads / key_heads; }
  int64_t key_width() const { return key_heads * key_dim; }
  int64_t inner() const { return heads * value_dim; }
  int64_t channels() const { return 2 * key_width() + inner(); }
  float query_scale() const { return 1 / std::sqrt(static_cast<float>(key_dim)); }

  int64_t state_values() const { return inner() * key_dim; }
  int64_t slot_values() const { return (taps - 1) * channels() + state_values(); }
  ConvolutionShape convolution() const { return {channels(), taps, slot_values()}; }
};

constexpr float kDeltaNormEpsilon = 1e-6F;  // Added to a squared length.
constexpr int64_t kDeltaMarkRows = 64;

}  // namespace samestep
