#include <mutex>
#include <set>
#include <utility>

#include "core/error.h"
#include "kernels/cuda/instructions.cuh"

namespace samestep::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next caller does not see it.
  throw RunError("A CUDA kernel could not be launched: ", cudaGetErrorString(status));
}

// A kernel gets more than 48 KiB only by asking, on each device. Asking for all there is, once,
// keeps threads that launch it with different sizes from undoing each other's request.
void allow_all_shared_memory(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  int device = 0;
  check(cudaGetDevice(&device));
  const std::scoped_lock lock(mutex);
  if (allowed.contains({kernel, device})) return;
  int limit = 0;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)));
  allowed.emplace(kernel, device);
}

}  // namespace

void launch_untyped(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
                    void** arguments) {
  if (shared_bytes > 0) allow_all_shared_memory(kernel);
  check(cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes,
                         static_cast<cudaStream_t>(stream)));
}

}  // namespace samestep::cuda
