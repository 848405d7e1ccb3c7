#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/stream.h"

#ifdef __CUDACC__
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/instructions_tma.cuh"
#include "kernels/cuda/instructions_warpgroup.cuh"
#else
#include "emulator/instructions.h"
#endif

// What every kernel file includes.
namespace samestep::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

// An empty grid launches nothing. A refused launch throws.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            Stream stream, const std::type_identity_t<Parameters>&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  launch_exactly<Parameters...>(kernel, grid, block, shared_bytes, stream, false, arguments...);
}

// From sm_90 on, the kernel starts while the one before it still runs, which hides the launch. CUDA
// calls this programmatic dependent launch. Each thread must call wait_for_earlier_kernels before
// it touches global memory or returns.
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                  Stream stream, const std::type_identity_t<Parameters>&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  launch_exactly<Parameters...>(kernel, grid, block, shared_bytes, stream, true, arguments...);
}

__host__ __device__ inline bool is_aligned(const void* pointer, size_t bytes = 16) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// These two are for blocks of one dimension.
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// The shuffle shows the compiler that all lanes agree, so descriptors stay in uniform registers.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(kAllLanes, warp_index() / 4, 0);
}

// One access of sizeof(Vector) bytes, which must be aligned to as many.
template <class Vector>
__device__ __forceinline__ Vector load(const void* from) {
  return *static_cast<const Vector*>(from);
}

template <class Vector>
__device__ __forceinline__ void store(void* to, const Vector& value) {
  *static_cast<Vector*>(to) = value;
}

// BF16 values travel as their bits: one in a uint16_t, or two in a uint32_t with the first low.
__device__ __forceinline__ uint16_t to_bf16(float value) {
  return static_cast<uint16_t>(pack_bf16(value, 0));
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U));
}

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(uint16_t bits) { return unpack_bf16(bits).x; }

// These round if the destination is BF16. Two values must be aligned as a whole.
__device__ __forceinline__ void store_one(float* to, float value) { *to = value; }
__device__ __forceinline__ void store_one(uint16_t* to, float value) { *to = to_bf16(value); }
__device__ __forceinline__ void store_two(float* to, float low, float high) {
  store(to, make_float2(low, high));
}
__device__ __forceinline__ void store_two(uint16_t* to, float low, float high) {
  store(to, pack_bf16(low, high));
}

// 2^-127 is subnormal.
__device__ __forceinline__ float from_e8m0(uint32_t byte) {
  return __uint_as_float(max(byte << 23, 1U << 22));
}

// Joins the values of each aligned run of kLanes lanes, and gives all of them the same bits.
template <int kLanes = kWarpSize, class T, class Join>
__device__ __forceinline__ T warp_reduce(T value, Join join) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes = kWarpSize, class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce<kLanes>(value, [](T a, T b) { return a + b; });
}

template <int kLanes = kWarpSize>
__device__ __forceinline__ float warp_max(float value) {
  return warp_reduce<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace samestep::cuda
