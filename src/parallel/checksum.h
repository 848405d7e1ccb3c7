#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "parallel/boxes.h"

namespace samestep {

// The checksum of the FP32 CPU values at `box` of a matrix, after rounding to `type`. It depends on
// each value's position, and the checksums of a box's parts add up to the box's, however it is cut.
uint32_t checksum_of(const at::Tensor& values, const Box& box, at::ScalarType type);

// Accumulates several such checksums, with a single device synchronisation in `read`.
class Checksums {
 public:
  explicit Checksums(size_t count) : sums_(count) {}

  void add(size_t index, const at::Tensor& values, const Box& box, at::ScalarType type);
  // For each of a stack of boxes, which lie `row_step` rows apart from `first` on.
  void add_stack(size_t index, const at::Tensor& values, const Box& first, int64_t row_step,
                 at::ScalarType type);
  // Only their low 32 bits count.
  std::vector<int64_t> read() &&;

 private:
  std::vector<int64_t> sums_;
  std::vector<size_t> pending_indices_;
  std::vector<at::Tensor> pending_;
};

}  // namespace samestep
