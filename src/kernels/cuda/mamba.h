#pragma once

#include <cstdint>

#include "kernels/cuda/convolution.h"

// Mamba-2's convolution, scan and gate, for training, prefill and decode. It runs the recurrence a
// row at a time, so a row's result does not depend on how its sequence was cut up.
namespace samestep::cuda {

struct MambaStep {
  MambaShape shape;
  int64_t trunk_count = 0;
  const Trunk* trunks = nullptr;
  const uint16_t* projected = nullptr;  // BF16 [rows, shape.width()]
  const float* taps = nullptr;          // [channels, taps]
  const float* conv_bias = nullptr;     // May be null.
  const float* dt_bias = nullptr;
  const float* a_log = nullptr;
  const float* skip = nullptr;
  float* store = nullptr;    // [slots, shape.slot_values()]. May be null if no trunk has a slot.
  float* out = nullptr;      // [rows, shape.inner()]. Only the trunks' rows are written.
  float* scratch = nullptr;  // [rows, shape.channels()]
};

// States of up to 256 values, and up to 8 taps.
bool supports(const MambaShape& shape);

void mamba_step(const MambaStep& args, Stream stream);

}  // namespace samestep::cuda
