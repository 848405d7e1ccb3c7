#include <algorithm>

#include "kernels/cpu/threads.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {

double CpuBackend::sum_of_squares(const Tensor& values) const {
  return kernels_.optimizer.sum_of_squares(data(values), values.numel());
}

void CpuBackend::adamw(const AdamWStep& step, const AdamWState& state,
                       const Tensor& gradient) const {
  const auto update = [&](int64_t at, int64_t size, float* master, int16_t* distances) {
    kernels_.optimizer.adamw(step, {size, master, data(gradient) + at, data(state.mean) + at,
                                    data(state.mean_square) + at, distances});
  };
  if (!state.is_split()) {
    constexpr int64_t kBlock = 16384;
    return for_each_row(ceil_div(gradient.numel(), kBlock), kBlock, [&](int64_t block) {
      const int64_t at = block * kBlock;
      update(at, std::min(kBlock, gradient.numel() - at), data(state.master) + at, nullptr);
    });
  }
  for (int64_t i = 0; i < state.weight->values.size(0); ++i) {
    const PackedMatrix matrix = packed(*state.weight, i);
    kernels_.matmul.rewrite(matrix, [&](int64_t first, int64_t rows, float* values) {
      const int64_t at = (i * matrix.outputs + first) * matrix.inputs;
      update(at, rows * matrix.inputs, values, data<int16_t>(state.master) + at);
    });
  }
}

}  // namespace samestep::cpu
