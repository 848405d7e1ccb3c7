#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "ops/weight.h"

// Tensors as the CPU kernels see them.
namespace samestep::cpu {

using Gradients = std::vector<Tensor>;

template <class T = float>
T* data(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_cpu() && tensor.is_contiguous());
  return tensor.data_ptr<T>();
}

inline std::span<const int64_t> ids_of(const Tensor& ids) {
  return {data<int64_t>(ids), static_cast<size_t>(ids.numel())};
}

inline Logits as_logits(const Tensor& logits) {
  return {data(logits), logits.size(0), logits.size(1)};
}

// Matrix `index` of a packed weight.
PackedMatrix packed(const Weight& weight, int64_t index = 0);
// The same for a backward kernel. It refuses the 8-bit formats, which those cannot read.
PackedMatrix trainable(const Weight& weight);

// Adds the rows of `parts` to a vector's gradient.
inline void add_rows_to_gradient(const Weight& weight, const Tensor& parts) {
  if (weight.gradient.defined()) weight.gradient.add_(parts.sum(0));
}

}  // namespace samestep::cpu
