#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/shared_matrix.cuh"

// Attention's products, in which a warp has 16 rows. Lane 4r + c holds, of each tile of 8 columns,
// columns 2c and 2c + 1 of rows r and r + 8. On sm_90 whole warpgroups use their asynchronous MMA,
// which gives the bits of mma.sync, so a product's sums may be touched only after `finish`.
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

template <int kWarps>
class Products {
 public:
  // The products of this warp's rows of `a` with every row of `b`.
  template <int kDim, int kLines>
  __device__ __forceinline__ static void multiply_rows(Tiles<kLines>& sums,
                                                       SharedMatrix<kWarps * kWarpRows> a,
                                                       SharedMatrix<kLines> b) {
    if (on_warpgroups()) {
      const uint64_t first = a.descriptor(64 * warpgroup_index());
      const uint64_t second = b.descriptor(0);
      begin_warpgroup_mmas(sums);
#pragma unroll
      for (int column = 0; column < kDim; column += 16)
        warpgroup_mma<false>(sums, first + a.step(column), second + b.step(column), column > 0);
      return commit_warpgroup_mmas();
    }
#pragma unroll
    for (int i = 0; i < kLines / 2; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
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
    // Two tiles of an MMA's sums are laid out just as the first factor of the next.
    uint32_t first[kLines / 16][4];
#pragma unroll
    for (int i = 0; i < kLines / 4; ++i) {
      const float (&tile)[4] = weights[i / 2];
      first[i / 4][i % 4] = pack_bf16(tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
    }
    if (on_warpgroups()) {
      const uint64_t second = b.template descriptor<true>(0);
      begin_warpgroup_mmas(sums, first);
#pragma unroll
      for (int line = 0; line < kLines; line += 16)
        warpgroup_mma_from_registers(sums, first[line / 16], second + line * kChunks);
      return commit_warpgroup_mmas();
    }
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
    if (!on_warpgroups()) fetch();
    multiply();
    if (on_warpgroups()) fetch();
  }

  // Waits for all products but the latest few, and names the sums of those that it waits for.
  template <int kPending = 0, class... Sums>
  __device__ __forceinline__ static void finish(Sums&... sums) {
    if (on_warpgroups()) finish_warpgroup_mmas<kPending>(sums...);
  }

  // Waits for this block's copies. It is also a barrier.
  __device__ __forceinline__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    if (on_warpgroups()) publish_to_warpgroups();
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static bool on_warpgroups() {
    return kWarps % 4 == 0 && has_warpgroup_mma();
  }
};

}  // namespace samestep::cuda::attention
