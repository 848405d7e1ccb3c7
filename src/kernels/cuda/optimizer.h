#pragma once

#include <cstdint>

#include "kernels/arguments.h"
#include "kernels/cuda/stream.h"

namespace samestep::cuda {

struct AdamWArrays {
  int64_t size = 0;
  float* master = nullptr;  // Null if it is split, as in AdamWState, into the last two.
  float* gradient = nullptr;
  float* mean = nullptr;
  float* mean_square = nullptr;
  uint16_t* weight = nullptr;
  int16_t* distances = nullptr;
};

// One pass over memory, which leaves the gradient zeroed.
void adamw(const AdamWStep& step, const AdamWArrays& arrays, Stream stream);

}  // namespace samestep::cuda
