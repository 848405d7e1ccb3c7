#include <cuda.h>

#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/instructions_tma.cuh"

namespace samestep::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next caller does not see it.
  throw RunError("A CUDA kernel could not be launched: ", cudaGetErrorString(status));
}

// A kernel gets more than 48 KiB only by asking, on each device. Asking for all there is, once,
// keeps threads that launch it with different sizes from undoing each other's request.
cudaFuncAttributes allow_all_shared_memory(const void* kernel, int device) {
  int limit = 0;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)));
  return attributes;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

// Readies a kernel for this device, and returns the architecture that its code was written for.
int prepare(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> architectures;
  const int device = current_device();
  const std::scoped_lock lock(mutex);
  int& architecture = architectures[{kernel, device}];
  if (architecture == 0) architecture = allow_all_shared_memory(kernel, device).ptxVersion;
  return architecture;
}

}  // namespace

void launch_untyped(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
                    bool is_early, void** arguments) {
  const bool can_wait = prepare(kernel) >= 90;  // Even a later card may be running sm_80's code.
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      grid, block, shared_bytes, static_cast<cudaStream_t>(stream), &early, is_early && can_wait};
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

TensorMap tensor_map(const void* values, int64_t rows, int64_t columns, int64_t stride,
                     int box_rows) {
  // Found through the runtime, so that the engine loads without a driver.
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault, nullptr));
    if (found == nullptr) throw RunError("The CUDA driver lacks cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  // The driver needs a context, which a new thread has only once the runtime has bound it.
  thread_local const cudaError_t bound = cudaSetDevice(current_device());
  check(bound);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride_bytes = 2 * stride;
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(values), sizes,
             &stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw RunError("cuTensorMapEncodeTiled failed with error ", static_cast<int>(status));
  return std::bit_cast<TensorMap>(map);
}

}  // namespace samestep::cuda
