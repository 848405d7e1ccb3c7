#include "ops/cuda/platform.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/backend.h"

namespace samestep::cuda {

Tensor Platform::empty(at::IntArrayRef shape, at::ScalarType type) const {
  return at::empty(shape, at::TensorOptions(type).device(card.device));
}

Tensor Platform::upload(const Tensor& host) const {
  return Backend(Precision::kBfloat16, card.device).upload(host);
}

Tensor Platform::upload_bytes(std::span<const std::byte> bytes, at::ScalarType type) const {
  const Tensor host =
      at::empty({static_cast<int64_t>(bytes.size() / c10::elementSize(type))}, type);
  std::ranges::copy(bytes, bytes_of(host).begin());
  return upload(host);
}

void* Platform::address(const Tensor& tensor) const {
  if (!tensor.defined()) return nullptr;
  // A bad address in a kernel would destroy the whole CUDA context.
  TORCH_INTERNAL_ASSERT(tensor.device() == card.device && tensor.is_contiguous());
  return tensor.data_ptr();
}

}  // namespace samestep::cuda
