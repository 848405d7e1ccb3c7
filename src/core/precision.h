#pragma once

#include <cstdint>

namespace samestep {

// What weights, matmul inputs, keys and values are rounded to. Arithmetic is always FP32.
enum class Precision : uint8_t { kFloat32, kBfloat16 };

constexpr int64_t bytes_per_value(Precision precision) {
  return precision == Precision::kBfloat16 ? 2 : 4;
}

}  // namespace samestep
