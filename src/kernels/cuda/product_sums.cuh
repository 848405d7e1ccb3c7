#pragma once

#include <cstdint>
#include <type_traits>

#include "core/weight_format.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/product_tiles.h"
#include "kernels/cuda/shared_matrix.cuh"

// The tensor cores' part of a product: from a slab in shared memory to sums in registers. In the
// forward pass weights are an MMA's first factor, whose height is fixed, and tokens its second. So
// on one card every tile uses the same kind of instruction over the same inputs in turn, and gives
// the same bits.
namespace samestep::cuda::product {

static_assert(kSlabBytes == kLineBytes);
constexpr int kSteps = kChunks / 2;  // An MMA takes two chunks of each line.

// One factor's part of a slab: a line for each of its rows, and a word of scales for each. If the
// factor is transposed, it has a row for each step of the sum instead.
struct Lines {
  SharedMatrix<kLineValues> values;
  uint32_t* scales;
};

struct Slab {
  Lines first;
  Lines second;
};

// A tile's shape, and which of its factors lie transposed in memory.
struct Form {
  TileShape shape;
  bool is_first_transposed = false;
  bool is_second_transposed = false;
};

template <WeightFormat kFormat>
__device__ __forceinline__ float scale_in(uint32_t word, int step) {
  if (kFormat == WeightFormat::kMxFp8) return from_e8m0(word >> 8 * step & 0xFF);
  return __uint_as_float(word);
}

// A warp's sums, in MMA tiles of 16 lines of the first factor, kStride apart, by 8 of the second.
template <int kTilesDown, int kTilesAcross, int kLinesApart>
struct Sums {
  static constexpr int kDown = kTilesDown;
  static constexpr int kAcross = kTilesAcross;
  static constexpr int kStride = kLinesApart;
  using Values = float[kDown][kAcross][4];

  // The lines of the two factors that make this lane's values[i][j][v].
  __device__ __forceinline__ int first_line(int i, int v) const {
    return first_begin + i * kStride + v / 2 * 8 + lane_index() / 4;
  }
  __device__ __forceinline__ int second_line(int j, int v) const {
    return second_begin + 8 * j + lane_index() % 4 * 2 + v % 2;
  }

  template <WeightFormat kFormat>
  __device__ __forceinline__ void add_scaled(const Values& block, const Slab& slab, int step,
                                             float factor) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const auto seconds = load<uint2>(slab.second.scales + second_line(j, 0));
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          const float scale = scale_in<kFormat>(slab.first.scales[first_line(i, v)], step) *
                              factor * scale_in<kFormat>(v % 2 == 0 ? seconds.x : seconds.y, step);
          values[i][j][v] = fmaf(block[i][j][v], scale, values[i][j][v]);
        }
      }
    }
  }

  int first_begin;
  int second_begin;
  Values values = {};
};

// Two of a word's four codes as FP16, over widening_divisor(). Where there is no instruction for
// it, their bits are only moved into place. Which two does not matter, as both factors agree.
__device__ __forceinline__ uint32_t widen_codes(uint32_t codes, int half) {
  if (has_unpack_e4m3()) return unpack_e4m3(static_cast<uint16_t>(codes >> 16 * half));
  const uint32_t high_bytes = half == 0 ? codes << 8 : codes;
  return (high_bytes & 0x80008000U) | (high_bytes & 0x7F007F00U) >> 1;
}

__device__ __forceinline__ float widening_divisor() { return has_unpack_e4m3() ? 1 : 256; }

template <WeightFormat kFormat>
__device__ __forceinline__ void mma(float (&into)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (is_quantised(kFormat)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t wide[4] = {widen_codes(a[0], half), widen_codes(a[1], half),
                                widen_codes(a[2], half), widen_codes(a[3], half)};
      mma_fp16(into, wide, widen_codes(b0, half), widen_codes(b1, half));
    }
  } else {
    mma_bf16(into, a, b0, b1);
  }
}

// With mma.sync, on any card. It widens 8-bit codes itself: for sm_90 and sm_100 the compiler would
// do the same to an E4M3 mma.sync, and add each product to its sum by a further instruction.
template <Form kForm>
struct WarpProduct {
  static constexpr TileShape kShape = kForm.shape;
  static constexpr int kSeconds = kShape.sums_per_thread() > 64 ? 64 : (kShape.rows > 16 ? 32 : 16);
  static constexpr int kWarpsDown = kShape.warps() / (kShape.rows / kSeconds);
  static constexpr int kDown = kShape.columns / kWarpsDown / 16;
  static constexpr int kAcross = kSeconds / 8;
  using Values = float[kDown][kAcross][4];

  __device__ __forceinline__ static void publish() {}

  // Only so many lines of the second factor are in use.
  template <WeightFormat kFormat, class Meanwhile>
  __device__ __forceinline__ void add(const Slab& slab, int seconds, Meanwhile meanwhile) {
    meanwhile();
    if (sums.second_begin >= seconds) return;
    if constexpr (is_quantised(kFormat)) {
      constexpr int kStepsPerScale = scale_block(kFormat).inputs / kChunkBytes / 2;
#pragma unroll 1
      for (int step = 0; step < kSteps; step += kStepsPerScale) {
        Values block = {};
#pragma unroll
        for (int i = 0; i < kStepsPerScale; ++i) multiply<kFormat>(block, slab, step + i);
        sums.template add_scaled<kFormat>(block, slab, step,
                                          widening_divisor() * widening_divisor());
      }
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply<kFormat>(sums.values, slab, step);
    }
  }

  template <WeightFormat kFormat>
  __device__ __forceinline__ void multiply(Values& into, const Slab& slab, int step) const {
    uint32_t b[kAcross / 2][4];
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) {
      const int line = sums.second_begin + 16 * j;
      kForm.is_second_transposed ? slab.second.values.load_second<true>(b[j], 16 * step, line)
                                 : slab.second.values.load_second(b[j], line, 16 * step);
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      uint32_t a[4];
      const int line = sums.first_begin + 16 * i;
      kForm.is_first_transposed ? slab.first.values.load_first<true>(a, 16 * step, line)
                                : slab.first.values.load_first(a, line, 16 * step);
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j) {
        mma<kFormat>(into[i][2 * j], a, b[j][0], b[j][1]);
        mma<kFormat>(into[i][2 * j + 1], a, b[j][2], b[j][3]);
      }
    }
  }

  Sums<kDown, kAcross, 16> sums{warp_index() % kWarpsDown * kDown * 16,
                                warp_index() / kWarpsDown * kSeconds};
};

// With Hopper's warpgroup MMA. Each group of four warps takes all of the second factor. In FP8 it
// keeps fewer bits than FP32 while it adds, but only over one block: blocks are joined here.
template <Form kForm>
struct WarpgroupProduct {
  static constexpr TileShape kShape = kForm.shape;
  static constexpr int kDown = kShape.columns / kShape.warps() / 16;
  static constexpr int kAcross = kShape.rows / 8;
  using Values = float[kDown][kAcross][4];

  __device__ __forceinline__ static void publish() { publish_to_warpgroups(); }

  template <WeightFormat kFormat, class Meanwhile>
  __device__ __forceinline__ void add(const Slab& slab, int /*seconds*/, Meanwhile meanwhile) {
    if constexpr (is_quantised(kFormat)) {
      multiply<true>(block, slab, meanwhile);
      sums.template add_scaled<kFormat>(block, slab, 0, 1);
    } else {
      multiply<false>(sums.values, slab, meanwhile);
    }
  }

  // Transposed or not, 64 rows of a factor take 64 lines. A step moves 2 chunks along a line, or
  // if transposed 16 lines down.
  template <bool kE4m3, class Meanwhile>
  __device__ __forceinline__ void multiply(Values& into, const Slab& slab,
                                           Meanwhile meanwhile) const {
    constexpr bool kFirst = kForm.is_first_transposed;
    constexpr bool kSecond = kForm.is_second_transposed;
    const uint64_t first = slab.first.values.descriptor<kFirst>(group_line);
    const uint64_t second = slab.second.values.descriptor<kSecond>(0);
    begin_warpgroup_mmas(into);
#pragma unroll
    for (uint64_t step = 0; step < kSteps; ++step) {
#pragma unroll
      for (uint64_t i = 0; i < kDown; ++i) {
        warpgroup_mma<kE4m3, kFirst, kSecond>(
            into[i], first + i * 64 * kChunks + step * (kFirst ? 16 * kChunks : 2),
            second + step * (kSecond ? 16 * kChunks : 2), step > 0 || !kE4m3);
      }
    }
    commit_warpgroup_mmas();
    meanwhile();
    finish_warpgroup_mmas(into);
  }

  int group_line = warpgroup_index() * kDown * 64;
  Sums<kDown, kAcross, 64> sums{group_line + warp_index() % 4 * 16, 0};
  Values block = {};
};

// Calls run(product) with the kind of product that suits the card.
template <Form kForm, bool kMayUseWarpgroups, class Run>
__device__ __forceinline__ void with_tensor_cores(const Run& run) {
  if constexpr (kMayUseWarpgroups) {
    if (has_warpgroup_mma()) return run(WarpgroupProduct<kForm>());
  }
  run(WarpProduct<kForm>());
}

// Two blocks on a processor hide each other's waits. That limits registers, so it is asked for only
// where nothing would spill.
__device__ constexpr int fewest_blocks(WeightFormat format, TileShape shape, bool warpgroups) {
  return !is_quantised(format) && shape.sums_per_thread() <= 64 && warpgroups ? 2 : 1;
}

}  // namespace samestep::cuda::product
