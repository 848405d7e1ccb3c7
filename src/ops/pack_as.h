#pragma once

#include "ops/backend.h"

namespace samestep {

// Rounds or quantises an FP32 master into a product's weight.
inline void pack_as(const Backend& ops, const Tensor& master, WeightFormat format, Weight& weight) {
  if (is_quantised(format)) {
    ops.pack(ops.quantise(master, format), weight);
  } else {
    ops.pack(master, precision_of(format), weight);
  }
}

}  // namespace samestep
