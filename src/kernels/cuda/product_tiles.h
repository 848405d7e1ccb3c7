#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/types.h"
#include "core/weight_format.h"
#include "kernels/arguments.h"

// What the product and the choice of its tiles agree on. Rows and columns are compiled in.
// Depth, stages and group are not, so the number of kernels stays small.
namespace samestep::cuda {

// Inputs come into shared memory in slabs: this many bytes of each row of both factors, and with 8
// bits a word of scales for each. That is one line of the cache, and one block of block FP8.
constexpr int kSlabBytes = 128;
constexpr int kMostSlabsPerStage = 4;
constexpr int kFewestStages = 2;
constexpr int kMostStages = 6;
constexpr int kStagingGap = 4;  // Floats after each row of staged sums, to spread them over banks.
constexpr int kRowTilesInGroup = 8;  // Unless tuned. See find_task.

struct TileShape {
  int rows;
  int columns;  // Rows of weights. With a GLU, half of them are gates.

  constexpr int warps() const { return rows * columns >= 128 * 128 ? 8 : 4; }
  constexpr int threads() const { return 32 * warps(); }
  constexpr int sums_per_thread() const { return rows * columns / threads(); }

  // Scaling needs registers for a second set of sums.
  constexpr bool is_compiled_for(WeightFormat format) const {
    return !is_quantised(format) || sums_per_thread() <= 64;
  }

  // The swizzle repeats after 8 lines, and each slab must start it afresh.
  constexpr int64_t bytes_per_slab(WeightFormat format) const {
    const int64_t lines = rows + columns;
    return round_up(lines * (kSlabBytes + (is_quantised(format) ? 4 : 0)), int64_t{8} * kSlabBytes);
  }

  // The sums leave through the memory that the slabs came through.
  constexpr int64_t shared_bytes(WeightFormat format, int64_t slabs) const {
    return std::max(slabs * bytes_per_slab(format), int64_t{4} * rows * (columns + kStagingGap));
  }
};

inline constexpr std::array<TileShape, 9> kTileShapes{{{16, 64},
                                                       {16, 128},
                                                       {32, 64},
                                                       {32, 128},
                                                       {64, 64},
                                                       {64, 128},
                                                       {64, 256},
                                                       {128, 128},
                                                       {128, 256}}};

// Those of product_tma.h.
inline constexpr std::array<TileShape, 10> kTmaShapes{{{64, 16},
                                                       {64, 32},
                                                       {64, 48},
                                                       {64, 64},
                                                       {64, 128},
                                                       {128, 64},
                                                       {128, 96},
                                                       {128, 128},
                                                       {128, 192},
                                                       {128, 256}}};

constexpr int64_t value_bytes(WeightFormat format) { return is_quantised(format) ? 1 : 2; }
constexpr int64_t slab_depth(WeightFormat format) { return kSlabBytes / value_bytes(format); }

constexpr TileShape shape_of(const ExpertTiles& tiles) {
  return {static_cast<int>(tiles.rows), static_cast<int>(tiles.columns)};
}

constexpr int64_t shared_bytes_of(const ExpertTiles& tiles, WeightFormat format) {
  return shape_of(tiles).shared_bytes(format, tiles.stages * (tiles.depth / slab_depth(format)));
}

// The nearest tiles that are compiled, and that need no more shared memory than a block may have
// on the card (cudaDeviceProp::sharedMemPerBlockOptin).
ExpertTiles fit_tiles(const ExpertTiles& wanted, WeightFormat format, int64_t shared_bytes);
// The tiles that the tuner should time. All of them fit already.
std::vector<ExpertTiles> candidate_tiles(WeightFormat format, int64_t shared_bytes);

// For experts without a tuned config, and for a dense layer. Pass them through fit_tiles.
ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format, int64_t tokens);
ExpertTiles dense_tiles(WeightFormat format, int64_t rows, int64_t columns, int64_t processors);
// The one of kTmaShapes that should be fastest.
TileShape tma_shape(int64_t rows, int64_t columns, int64_t depth, int64_t processors);

}  // namespace samestep::cuda
