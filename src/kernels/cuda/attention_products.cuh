#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/shared_matrix.cuh"

// Attention's products, in which a warp has 16 rows. Lane 4r + c holds, of each tile of 8 columns,
// columns 2c and 2c + 1 of rows r and r + 8.
namespace samestep::cuda::attention {

constexpr int kWarpRows = 16;

template <int kColumns>
using Tiles = float[kColumns / 8][4];

// Of this lane's value v in a tile.
__device__ __forceinline__ int row_in_block(int v) {
  return warp_index() * kWarpRows + lane_index() / 4 + v / 2 * 8;
}
__device__ __forceinline__ int column_in(int tile, int v) {
  return 8 * tile + lane_index() % 4 * 2 + v % 2;
}

// Two tiles of an MMA's sums, in BF16, are laid out just as the first factor of the next.
template <int kLines>
__device__ __forceinline__ void round_weights(uint32_t (&factors)[kLines / 16][4],
                                              const Tiles<kLines>& weights) {
#pragma unroll
  for (int i = 0; i < kLines / 4; ++i) {
    const float (&tile)[4] = weights[i / 2];
    factors[i / 4][i % 4] = i % 2 == 0 ? pack_bf16(tile[0], tile[1]) : pack_bf16(tile[2], tile[3]);
  }
}

// With mma.sync, on any card.
template <int kWarpCount>
struct WarpProducts {
  static constexpr int kWarps = kWarpCount;
  static constexpr int kBuffers = 1;  // For blocks of keys. Some cards have room for no more.

  // A card that lacks the instructions gets an empty kernel, which is never launched.
  __device__ static bool exist() { return true; }

  // The products of this warp's rows of `a` with every row of `b`.
  template <int kDim, int kLines>
  __device__ __forceinline__ static void multiply_rows(Tiles<kLines>& sums,
                                                       SharedMatrix<kWarps * kWarpRows> a,
                                                       SharedMatrix<kLines> b) {
#pragma unroll
    for (int i = 0; i < kLines / 2; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll(kDim > 128 ? 2 : 4)  // More would spill registers.
    for (int column = 0; column < kDim; column += 16) {
      uint32_t first[4];
      a.load_first(first, warp_index() * kWarpRows, column);
#pragma unroll
      for (int line = 0; line < kLines; line += 16) {
        uint32_t second[4];
        b.load_second(second, line, column);
        mma_bf16(sums[line / 8], first, second[0], second[1]);
        mma_bf16(sums[line / 8 + 1], first, second[2], second[3]);
      }
    }
  }

  // Adds the rows of `b`, times weights that are rounded to BF16.
  template <int kColumns, int kLines>
  __device__ __forceinline__ static void add_weighted_rows(Tiles<kColumns>& sums,
                                                           const Tiles<kLines>& weights,
                                                           SharedMatrix<kLines> b) {
    uint32_t first[kLines / 16][4];
    round_weights<kLines>(first, weights);
#pragma unroll
    for (int line = 0; line < kLines; line += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t second[4];
        b.template load_second<true>(second, line, column);
        mma_bf16(sums[column / 8], first[line / 16], second[0], second[1]);
        mma_bf16(sums[column / 8 + 1], first[line / 16], second[2], second[3]);
      }
    }
  }

  // Starts some products and some copies. Whichever run in the background go first.
  template <class Multiply, class Fetch>
  __device__ __forceinline__ static void overlap(const Multiply& multiply, const Fetch& fetch) {
    fetch();
    multiply();
  }

  // A product's sums may be touched only after this.
  template <class... Sums>
  __device__ static void finish(Sums&... /*sums*/) {}

  // Waits for this block's copies. It is also a barrier.
  __device__ __forceinline__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }
};

// The same with Hopper's warpgroup MMA, which reads `b` once for four warps.
template <int kWarpCount>
struct WarpgroupProducts {
  static constexpr int kWarps = kWarpCount;
  static constexpr int kBuffers = 2;

  __device__ static bool exist() { return has_warpgroup_mma(); }

  template <int kDim, int kLines>
  __device__ __forceinline__ static void multiply_rows(Tiles<kLines>& sums,
                                                       SharedMatrix<kWarps * kWarpRows> a,
                                                       SharedMatrix<kLines> b) {
    const uint64_t first = a.descriptor(4 * kWarpRows * warpgroup_index());
    const uint64_t second = b.descriptor(0);
    begin_warpgroup_mmas(sums);
#pragma unroll
    for (int column = 0; column < kDim; column += 16)
      warpgroup_mma<false>(sums, first + a.step(column), second + b.step(column), column > 0);
    commit_warpgroup_mmas();
  }

  template <int kColumns, int kLines>
  __device__ __forceinline__ static void add_weighted_rows(Tiles<kColumns>& sums,
                                                           const Tiles<kLines>& weights,
                                                           SharedMatrix<kLines> b) {
    uint32_t first[kLines / 16][4];
    round_weights<kLines>(first, weights);
    const uint64_t second = b.template descriptor<true>(0);
    begin_warpgroup_mmas(sums, first);
#pragma unroll
    for (uint64_t line = 0; line < kLines; line += 16)
      warpgroup_mma_from_registers(sums, first[line / 16], second + line * kChunks);
    commit_warpgroup_mmas();
  }

  template <class Multiply, class Fetch>
  __device__ __forceinline__ static void overlap(const Multiply& multiply, const Fetch& fetch) {
    multiply();
    fetch();
  }

  template <class... Sums>
  __device__ __forceinline__ static void finish(Sums&... sums) {
    finish_warpgroup_mmas(sums...);
  }

  __device__ __forceinline__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    publish_to_warpgroups();
    __syncthreads();
  }
};

}  // namespace samestep::cuda::attention
