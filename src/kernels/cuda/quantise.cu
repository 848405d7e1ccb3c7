#include "kernels/cuda/quantise.h"

#include "core/types.h"
#include "kernels/cuda/quad.cuh"

namespace samestep::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSpan = kQuad * kWarpSize;  // The columns that a warp rounds.

// The bits of the largest magnitude in kLanes lanes. Compared as integers, a NaN is not lost.
template <int kLanes>
__device__ uint32_t peak_bits(const Quad& x) {
  const auto bits = [](float value) { return __float_as_uint(value) & 0x7FFFFFFFU; };
  const uint32_t own = max(max(bits(x[0]), bits(x[1])), max(bits(x[2]), bits(x[3])));
  return warp_reduce<kLanes>(own, [](uint32_t a, uint32_t b) { return max(a, b); });
}

// Of the least power of two that brings the peak down to 448, which is 1.75 * 2^8.
__device__ uint32_t e8m0_for(uint32_t peak) {
  constexpr uint32_t kCarryAbove175 = 0x1FFFFF;
  return peak >= 0x7F800000U ? 255U : max((peak + kCarryAbove175) >> 23, 8U) - 8;
}

// Returns the scale of this lane's block, which the block's first lane also stores.
template <WeightFormat kFormat>
__device__ float choose_scale(const QuantiseRows& rows, int64_t row, int64_t column,
                              const Quad& x) {
  constexpr int kBlock = scale_block(kFormat).inputs;
  const uint32_t peak = peak_bits<kBlock / kQuad>(x);
  const bool stores = column % kBlock == 0 && column < rows.width;
  const int64_t at = row * ceil_div(rows.width, kBlock) + column / kBlock;
  if constexpr (kFormat == WeightFormat::kMxFp8) {
    if (stores) static_cast<uint8_t*>(rows.scales)[at] = static_cast<uint8_t>(e8m0_for(peak));
    return from_e8m0(e8m0_for(peak));
  } else {
    const float scale = __uint_as_float(max(peak, __float_as_uint(kLeastBlockPeak))) / kLargestE4m3;
    if (stores) static_cast<float*>(rows.scales)[at] = scale;
    return scale;
  }
}

template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads) quantise_kernel(QuantiseRows rows) {
  wait_for_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  if (row >= (rows.rows_in_use != nullptr ? *rows.rows_in_use : rows.rows)) return;
  const int64_t column = int64_t{blockIdx.y} * kSpan + int64_t{kQuad} * lane_index();
  const auto read = [&](const auto* from) {
    return load_quad(from + row * rows.width, column, rows.width);
  };
  const Quad x = rows.is_fp32 ? read(static_cast<const float*>(rows.from))
                              : read(static_cast<const uint16_t*>(rows.from));
  const float scale = choose_scale<kFormat>(rows, row, column, x);
  const uint32_t low = pack_e4m3(x[0] / scale, x[1] / scale);
  const uint32_t high = pack_e4m3(x[2] / scale, x[3] / scale);
  if (column < rows.width) store(rows.codes + row * rows.width + column, low | high << 16);
}

}  // namespace

void quantise_rows(const QuantiseRows& rows, Stream stream) {
  const dim3 grid(ceil_div(rows.rows, kWarps), ceil_div(rows.width, kSpan));
  launch_early(rows.format == WeightFormat::kMxFp8 ? quantise_kernel<WeightFormat::kMxFp8>
                                                   : quantise_kernel<WeightFormat::kBlockFp8>,
               grid, kThreads, 0, stream, rows);
}

}  // namespace samestep::cuda
