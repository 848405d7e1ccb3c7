#include "kernels/cuda/product_tiles.h"

#include <algorithm>
#include <cmath>

namespace samestep::cuda {
namespace {

constexpr int64_t kLargestGroup = 1024;

double octaves_apart(int64_t compiled, int64_t wanted) {
  return std::abs(std::log2(static_cast<double>(std::max<int64_t>(wanted, 1)) / compiled));
}

// A mismatch in rows weighs more, because rows decide how much of a tile is padding.
TileShape nearest_shape(const ExpertTiles& wanted, WeightFormat format, int64_t shared_bytes) {
  const auto distance = [&](const TileShape& shape) {
    const bool fits = shape.shared_bytes(format, kFewestStages) <= shared_bytes;
    if (!fits || !shape.is_compiled_for(format)) return HUGE_VAL;
    return 4 * octaves_apart(shape.rows, wanted.rows) +
           octaves_apart(shape.columns, wanted.columns);
  };
  return std::ranges::min(kTileShapes, {}, distance);
}

}  // namespace

ExpertTiles fit_tiles(const ExpertTiles& wanted, WeightFormat format, int64_t shared_bytes) {
  const TileShape shape = nearest_shape(wanted, format, shared_bytes);
  const int64_t slab = slab_depth(format);
  ExpertTiles tiles{.rows = shape.rows,
                    .columns = shape.columns,
                    .depth = std::clamp<int64_t>(wanted.depth / slab, 1, kMostSlabsPerStage) * slab,
                    .group = std::clamp<int64_t>(wanted.group, 1, kLargestGroup),
                    .stages = std::clamp<int64_t>(wanted.stages, kFewestStages, kMostStages)};
  // Depth is reduced first: it only saves barriers, while stages hide the latency of memory.
  const auto too_large = [&] { return shared_bytes_of(tiles, format) > shared_bytes; };
  while (too_large() && tiles.depth > slab) tiles.depth -= slab;
  while (too_large() && tiles.stages > kFewestStages) --tiles.stages;
  return tiles;
}

// Reasoned, not measured. An expert with few rows is bound by memory, and wants many small blocks
// with much in flight. With many rows it wants the largest tile of which two share a processor.
ExpertTiles default_tiles(const ExpertShape& shape, WeightFormat format, int64_t tokens) {
  const int64_t mean_rows = tokens * shape.routing.top_k / shape.experts;
  const int64_t slab = slab_depth(format);
  if (mean_rows <= 8) return {16, 64, slab, 1, 5};
  if (mean_rows <= 24) return {32, 128, slab, 1, 4};
  const int64_t group = mean_rows > 256 ? kRowTilesInGroup : 1;
  return {mean_rows <= 96 || is_quantised(format) ? 64 : 128, 128, slab, group, 3};
}

// Reasoned too. With the inner dimension whole, only smaller tiles can fill a card, so this takes
// the largest that is mostly rows and leaves few processors idle.
ExpertTiles dense_tiles(WeightFormat format, int64_t rows, int64_t columns, int64_t processors) {
  const int64_t slab = slab_depth(format);
  const auto choices = std::to_array<ExpertTiles>({{128, 128, slab, kRowTilesInGroup, 3},
                                                   {64, 128, slab, kRowTilesInGroup, 4},
                                                   {64, 64, slab, kRowTilesInGroup, 6},
                                                   {32, 64, slab, kRowTilesInGroup, 6}});
  for (const ExpertTiles& tiles : choices) {
    const int64_t blocks = ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.columns);
    if (2 * rows > tiles.rows && 4 * blocks >= 3 * processors) return tiles;
  }
  return {16, 64, 2 * slab, kRowTilesInGroup, 5};
}

// Reasoned as well. A slab costs the cycles of its MMAs, which for narrow tiles are those of
// reading shared memory, or else those of loading it from L2.
TileShape tma_shape(int64_t rows, int64_t columns, int64_t depth, int64_t processors) {
  const auto cycles = [&](const TileShape& shape) {
    const int multiplying = shape.rows / 64 * std::max(2 * shape.columns, 64 + shape.columns);
    const int64_t loading = 3 * (std::min<int64_t>(rows, shape.rows) + shape.columns);
    const int64_t storing = 500 + shape.rows * shape.columns / 16;
    const int64_t tiles = ceil_div(rows, shape.rows) * ceil_div(columns, shape.columns);
    return ceil_div(tiles, processors) *
           (ceil_div(depth, 64) * std::max<int64_t>(multiplying, loading) + storing);
  };
  return std::ranges::min(kTmaShapes, {}, cycles);
}

std::vector<ExpertTiles> candidate_tiles(WeightFormat format, int64_t shared_bytes) {
  std::vector<ExpertTiles> candidates;
  const auto offer = [&](const ExpertTiles& tiles) {
    if (fit_tiles(tiles, format, shared_bytes) == tiles) candidates.push_back(tiles);
  };
  for (const auto [rows, columns] : kTileShapes) {
    for (const int64_t depth : {slab_depth(format), 2 * slab_depth(format)}) {
      for (const int64_t stages : {2, 3, 4, 5}) {
        offer({rows, columns, depth, 1, stages});
        // Groups share an expert's weights among its row tiles, and short tiles are for one each.
        if (rows >= 64) offer({rows, columns, depth, kRowTilesInGroup, stages});
      }
    }
  }
  return candidates;
}

}  // namespace samestep::cuda
