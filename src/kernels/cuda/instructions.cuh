#pragma once

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/stream.h"

// Whatever the kernels use that is not plain CUDA C. The tests' emulator has a twin of each.
namespace samestep::cuda {

void launch_untyped(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
                    bool is_early, void** arguments);

template <class... Parameters>
void launch_exactly(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                    Stream stream, bool is_early, const Parameters&... arguments) {
  const void* addresses[] = {&arguments..., nullptr};
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, stream, is_early,
                 const_cast<void**>(addresses));
}

// See launch_early. The kernel after this one may then start in its turn.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The bytes that the launch asked for, aligned as warpgroup MMAs need.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// A block has one variable for each type and number.
template <class T, int kNumber = 0>
__device__ __forceinline__ T& static_shared() {
  __shared__ __align__(16) T variable;
  return variable;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 aligned bytes to shared memory, or to zero them without reading `from`.
__device__ __forceinline__ void copy_async_16(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_async_4(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(present ? 4 : 0)
               : "memory");
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's latest groups. Other threads need a barrier besides.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Lane 8m + r names row r, of 16 bytes, of matrix m. Lane 4r + c gets word c of each one's row r.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane 4r + c gets value r of each one's rows 2c and 2c + 1.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16, 8] += a[16, 16] b[8, 16]^T, with two values in a word. Lane 4r + c holds
//   of a, word c of rows r and r + 8, then word c + 4 of the same rows;
//   of b, words c and c + 4 of row r;
//   of the sums, columns 2c and 2c + 1 of row r, then of row r + 8.
__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_fp16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Within 2 ulp. It gives exactly 1 for 0, and 0 for -inf.
__device__ __forceinline__ float exp2_fast(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Rounds to the nearest, ties to even.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds to the nearest, ties to even, and saturates at 448.
__device__ __forceinline__ uint16_t pack_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

__device__ constexpr bool has_unpack_e4m3() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return true;
#else
  return false;
#endif
}

// To a pair of FP16 values.
__device__ __forceinline__ uint32_t unpack_e4m3(uint16_t codes) {
  uint32_t pair = 0;
  if constexpr (has_unpack_e4m3()) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

}  // namespace samestep::cuda
