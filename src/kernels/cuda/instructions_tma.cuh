#pragma once

#include <cstdint>

#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/instructions_warpgroup.cuh"

// Hopper's tensor memory accelerator (TMA), which copies a box of a matrix to shared memory at one
// thread's request, and the barriers that say when it has. The tests' emulator has a twin of each.
namespace samestep::cuda {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// For a matrix of BF16, whose stride is in values. A box is 64 values wide, and lands swizzled.
TensorMap tensor_map(const void* values, int64_t rows, int64_t columns, int64_t stride,
                     int box_rows);

// It lies in shared memory. A phase ends once its arrivals and the bytes that they expect have
// come.
using Barrier = uint64_t;

__device__ __forceinline__ void init_barrier(Barrier* barrier, int arrivals) {
  SAMESTEP_ON_HOPPER("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                     "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(Barrier* barrier) {
  SAMESTEP_ON_HOPPER(
      "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  SAMESTEP_ON_HOPPER(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

// Waits while the current phase's number has this parity.
__device__ __forceinline__ void wait_for_phase(Barrier* barrier, int parity) {
  SAMESTEP_ON_HOPPER(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      " @!over bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

// Zeros stand for what lies outside the matrix, on any side. The map must be a kernel's parameter.
__device__ __forceinline__ void copy_box(void* to, const TensorMap& map, int row, int column,
                                         Barrier* barrier) {
  SAMESTEP_ON_HOPPER(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}

// Into L2, which is never stale. So it need not wait for an earlier kernel.
__device__ __forceinline__ void prefetch_box(const TensorMap& map, int row, int column) {
  SAMESTEP_ON_HOPPER("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
                     "r"(column), "r"(row));
}

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  SAMESTEP_ON_HOPPER("prefetch.tensormap [%0];" ::"l"(&map));
}

// A whole warpgroup gives up or takes registers, until each of its threads has so many.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  SAMESTEP_ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  SAMESTEP_ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace samestep::cuda
