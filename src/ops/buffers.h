#pragma once

#include <ATen/core/Tensor.h>

namespace samestep {

// An uninitialised CPU tensor whose memory is used again once it is freed. torch's own allocator
// hands large blocks back to the system, and every step would fault their pages in afresh.
at::Tensor recycled_tensor(at::IntArrayRef shape, at::ScalarType type = at::kFloat);

// The same on any device, or on that of `like`. Other devices' allocators recycle by themselves.
at::Tensor recycled_on(at::Device device, at::IntArrayRef shape, at::ScalarType type = at::kFloat);
at::Tensor recycled_beside(const at::Tensor& like, at::IntArrayRef shape,
                           at::ScalarType type = at::kFloat);
// `values` as another type, outside autograd.
at::Tensor recycled_as(const at::Tensor& values, at::ScalarType type);

// The most memory that the pool keeps, given the peak that was in use.
inline int64_t recycled_bytes_limit(int64_t peak_bytes) { return peak_bytes * 9 / 8; }
// Returns the pool's idle blocks to the system.
void release_recycled_memory();

// Frees a tensor's memory, and gives it other memory of any contents. It and its views stay valid
// in between, but may not be read. Either may be repeated. Padding between rows reads as zeros.
void release_storage(const at::Tensor& tensor);
void reclaim_storage(const at::Tensor& tensor);
inline bool has_storage(const at::Tensor& tensor) {
  return tensor.defined() && tensor.storage().data() != nullptr;
}
// All of its memory, flat.
at::Tensor whole_storage(const at::Tensor& tensor);

// A zeroed CPU tensor for weights and optimizer state. Many share one block of huge pages, which
// the processor streams faster. A block is freed with its last tensor.
at::Tensor lasting_tensor(at::IntArrayRef shape, at::ScalarType type = at::kFloat);
// The same on any device.
at::Tensor lasting_on(at::Device device, at::IntArrayRef shape, at::ScalarType type = at::kFloat);

}  // namespace samestep
