#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/product.h"
#include "kernels/cuda/product_tasks.cuh"

// Finishes a warp's sums in its registers, since shared memory is already filling for the next
// tile. The steps are those of store_results in product.cu.
namespace samestep::cuda::product {

// 16 rows by kTiles tiles of 8 columns. With two halves, the first holds the gates.
template <int kTiles, int kHalves>
class WarpResults {
 public:
  __device__ __forceinline__ WarpResults(const Product& product, float (&sums)[kTiles][4],
                                         int first_row, int first_output)
      : product_(product),
        sums_(sums),
        row_(first_row + lane_index() / 4),
        first_output_(first_output),
        tiles_(min(kOutputTiles, (product.outputs - first_output) / 8)) {}

  __device__ __forceinline__ void store() {
    const int64_t width = product_.outputs;
    if (product_.depth == 0) scale();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (product_.bias != nullptr) add(half, product_.bias + half * width, 0);
      if (product_.preactivations != nullptr)
        store(half, product_.preactivations + half * width, kHalves * width);
    }
    activate();
    if (product_.residual != nullptr) add(0, product_.residual, width);
    product_.is_fp32 ? store(0, static_cast<float*>(product_.results), width)
                     : store(0, static_cast<uint16_t*>(product_.results), width);
  }

 private:
  static constexpr int kOutputTiles = kTiles / kHalves;
  static constexpr int64_t kTileWidth = 8;

  __device__ static int own_column() { return lane_index() % 4 * 2; }

  __device__ __forceinline__ void scale() {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i)
      sums_[i / 4][i % 4] *= scale_at(product_.adapter, first_output_ + i / 4 * 8);
  }

  __device__ __forceinline__ void activate() {
    if (kHalves == 1 && !product_.activation) return;
#pragma unroll
    for (int i = 0; i < 4 * kOutputTiles; ++i) {
      float& sum = sums_[i / 4][i % 4];
      sum = kHalves == 2 ? glu_of(product_)(sum, sums_[kTiles - kOutputTiles + i / 4][i % 4])
                         : squared_relu(sum);
    }
  }

  // Calls visit(first, v) for this lane's two rows, whose sums are v and v + 1 of each tile.
  template <class Value, class Visit>
  __device__ __forceinline__ void for_each_row(Value* matrix, int64_t stride,
                                               const Visit& visit) const {
#pragma unroll
    for (int v = 0; v < 4; v += 2) {
      const int row = row_ + 4 * v;
      visit(matrix + row * stride + first_output_, v, row < product_.rows ? tiles_ : 0);
    }
  }

  __device__ __forceinline__ void add(int half, const float* matrix, int64_t stride) {
    for_each_row(matrix + own_column(), stride, [&](const float* first, int v, int tiles) {
#pragma unroll
      for (int j = 0; j < kOutputTiles; ++j) {
        const float2 addends = j < tiles ? load<float2>(first + j * kTileWidth) : make_float2(0, 0);
        sums_[half * kOutputTiles + j][v] += addends.x;
        sums_[half * kOutputTiles + j][v + 1] += addends.y;
      }
    });
  }

  __device__ __forceinline__ void store(int half, float* matrix, int64_t stride) const {
    for_each_row(matrix + own_column(), stride, [&](float* first, int v, int tiles) {
#pragma unroll
      for (int j = 0; j < kOutputTiles; ++j) {
        const float (&tile)[4] = sums_[half * kOutputTiles + j];
        if (j < tiles) store_two(first + j * kTileWidth, tile[v], tile[v + 1]);
      }
    });
  }

  // A tile's row is half a sector. So neighbours trade, and each stores four values of one of two
  // tiles.
  __device__ __forceinline__ void store(int half, uint16_t* matrix, int64_t stride) const {
    const int odd = lane_index() % 2;
    const int column = 8 * odd + lane_index() % 4 / 2 * 4;
    for_each_row(matrix + column, stride, [&](uint16_t* first, int v, int tiles) {
      const auto packed = [&](int j) {
        const float (&tile)[4] = sums_[half * kOutputTiles + min(j, kOutputTiles - 1)];
        return pack_bf16(tile[v], tile[v + 1]);
      };
#pragma unroll
      for (int j = 0; j < kOutputTiles; j += 2) {
        const uint32_t left = packed(j);
        const uint32_t right = packed(j + 1);
        const uint32_t traded = __shfl_xor_sync(kAllLanes, odd != 0 ? left : right, 1);
        if (j + odd >= tiles) continue;
        cuda::store(first + j * kTileWidth,
                    odd != 0 ? make_uint2(traded, right) : make_uint2(left, traded));
      }
    });
  }

  const Product& product_;
  float (&sums_)[kTiles][4];
  int row_;
  int first_output_;
  int tiles_;  // Those of a half that lie within the results.
};

}  // namespace samestep::cuda::product
