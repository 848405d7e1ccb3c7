#include "core/types.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/quad.cuh"

// A warp takes a square of results. Its lanes share the inner dimension out in the same way for
// every row, so a row's bits do not depend on its batch.
namespace samestep::cuda {
namespace {

constexpr int kSide = 8;
constexpr int kWarps = 4;  // They take different rows, and find the same weights in L1.
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads) fp32_product_kernel(Fp32Product args) {
  wait_for_earlier_kernels();
  const int first_row = (blockIdx.x * kWarps + warp_index()) * kSide;
  const int first_output = blockIdx.y * kSide;
  if (first_row >= args.rows) return;
  float sums[kSide][kSide] = {};
  for (int at = lane_index() * kQuad; at < args.depth; at += kWarpSize * kQuad) {
    Quad weights[kSide];
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const int64_t output = min(first_output + j, args.outputs - 1);
      weights[j] = load_quad(args.weights + output * args.depth, at, args.depth);
    }
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const int64_t row = min(first_row + i, args.rows - 1);
      const Quad x = load_quad(args.x + row * args.depth, at, args.depth);
#pragma unroll
      for (int j = 0; j < kSide; ++j) sums[i][j] = add_dot(x, weights[j], sums[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    const int64_t row = first_row + i / kSide;
    const int output = first_output + i % kSide;
    if (row >= args.rows || output >= args.outputs) continue;
    const float sum = warp_sum(sums[i / kSide][i % kSide]);
    if (lane_index() == 0) args.results[row * args.outputs + output] = sum;
  }
}

}  // namespace

void multiply_fp32(const Fp32Product& product, Stream stream) {
  const dim3 grid(ceil_div(product.rows, int64_t{kWarps} * kSide),
                  ceil_div(product.outputs, kSide));
  launch_early(fp32_product_kernel, grid, kThreads, 0, stream, product);
}

}  // namespace samestep::cuda
