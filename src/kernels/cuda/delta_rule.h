#pragma once

#include <cstdint>

#include "kernels/cuda/convolution.h"

// The gated delta rule, as kernels/recurrent_layout.h states it and its gradient. It runs a row at
// a time, so a row's result does not depend on how its sequence was cut up.
namespace samestep::cuda {

// In a slot, the state is [heads, value_dim, key_dim].
struct DeltaStep {
  DeltaShape shape;
  int64_t trunk_count = 0;
  const Trunk* trunks = nullptr;
  const uint16_t* qkv = nullptr;    // BF16 [rows, shape.channels()]
  const uint16_t* gates = nullptr;  // BF16 [rows, 2 * heads]
  const float* taps = nullptr;      // [channels, taps]
  const float* dt_bias = nullptr;
  const float* a_log = nullptr;
  float* store = nullptr;    // [slots, shape.slot_values()]. May be null if no trunk has a slot.
  float* out = nullptr;      // [rows, shape.inner()]. Only the trunks' rows are written.
  float* errors = nullptr;   // Likewise, for backward. May be null.
  float* scratch = nullptr;  // [rows, shape.channels()]
};

// Heads of up to 256 values, and up to 8 taps.
bool supports(const DeltaShape& shape);

void delta_step(const DeltaStep& args, Stream stream);

// A trunk or a branch that has rows. They are listed in the order of their rows.
struct DeltaRun {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t trunk = 0;     // Its own index, if it is one.
  int64_t branches = 0;  // They come next.
};

inline int64_t delta_marks(int64_t rows, int64_t runs) { return rows / kDeltaMarkRows + runs; }

// The recurrence alone, after the convolution and the norms.
struct DeltaGradient {
  DeltaShape shape;
  int64_t run_count = 0;
  const DeltaRun* runs = nullptr;
  const float* queries = nullptr;  // This and the next are [rows, key_heads, key_dim].
  const float* keys = nullptr;
  const float* writes = nullptr;  // This and the next are [rows, heads].
  const float* decays = nullptr;
  const float* errors = nullptr;  // This and the next two are [rows, heads, value_dim].
  const float* d_out = nullptr;
  float* d_values = nullptr;
  float* d_queries = nullptr;  // This and the next two are terms: [rows, heads, key_dim].
  float* d_keys = nullptr;
  float* d_log_decays = nullptr;
  float* carried = nullptr;  // Scratch of a state for each run,
  float* marks = nullptr;    // and for each of delta_marks.
};

void delta_backward(const DeltaGradient& args, Stream stream);

}  // namespace samestep::cuda
