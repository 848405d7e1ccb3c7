#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/product.h"

// Which rows of which matrices a block of a product works on.
namespace samestep::cuda::product {

struct Grid {
  int column_tiles;
  int group;
};

struct Task {
  RowTile tile;
  int column_tile;
};

struct TileIndex {
  int row;
  int column;
};

// Blocks take a group of row tiles for one column tile before the next, to share weights in L2.
__device__ inline TileIndex grouped_tile(int index, int row_tiles, const Grid& grid) {
  const int first = index / grid.column_tiles / grid.group * grid.group;
  const int group = min(grid.group, row_tiles - first);
  const int within = index - first * grid.column_tiles;
  return {first + within % group, within / group};
}

// Experts' grids are sized for the worst case, so their last blocks get no rows.
__device__ inline Task find_task(const Buckets& buckets, const Grid& grid, int rows,
                                 int tile_rows) {
  const bool is_dense = buckets.tiles == nullptr;
  const int row_tiles = is_dense ? (rows + tile_rows - 1) / tile_rows : *buckets.tile_count;
  const auto block = static_cast<int>(blockIdx.x);
  if (block >= row_tiles * grid.column_tiles) return {};
  const auto [tile, column_tile] = grouped_tile(block, row_tiles, grid);
  const RowTile dense{0, tile * tile_rows, min(tile_rows, rows - tile * tile_rows)};
  return {is_dense ? dense : buckets.tiles[tile], column_tile};
}

// Lines past the tile's last row repeat it. Their sums are never stored.
__device__ inline int input_row(const Factor& inputs, const Buckets& buckets, const RowTile& tile,
                                int line) {
  const int row = tile.first_row + min(line, tile.rows - 1);
  return inputs.is_by_token ? buckets.tokens[row] : row;
}

// With a GLU, an output takes two rows of weights: its gate, and `outputs` rows later its other
// half.
constexpr int rows_per_output(const Product& product) {
  return product.activation ? static_cast<int>(first_projections(*product.activation)) : 1;
}

__device__ inline Glu glu_of(const Product& product) {
  return Glu(product.activation.value_or(Activation::kSwiGlu));
}

// The rows of one expert's weights, or of a dense layer's.
constexpr int matrix_rows(const Product& product) {
  return rows_per_output(product) * product.outputs;
}

// A tile's lines of weights are dealt in the same way. Lines past the last output repeat it.
__device__ inline int weight_row(const Product& product, const Task& task, int columns, int line) {
  const int outputs = rows_per_output(product) == 2 ? columns / 2 : columns;
  const int half = line >= outputs ? 1 : 0;
  return half * product.outputs +
         min((task.column_tile - half) * outputs + line, product.outputs - 1);
}

__device__ inline bool has_row(const Band& band, int row) {
  return row >= band.first_row && row < band.first_row + band.rows;
}

// Bands that have a scale begin at multiples of 8, so a quad has one scale.
__device__ inline float scale_at(const AdapterTerm& adapter, int output) {
  float scale = 1;
#pragma unroll
  for (const Band& band : adapter.bands) scale = has_row(band, output) ? band.scale : scale;
  return scale;
}

}  // namespace samestep::cuda::product
