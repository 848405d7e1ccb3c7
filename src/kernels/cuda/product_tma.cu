#include "kernels/cuda/product_tma.h"

#include <algorithm>
#include <stdexcept>

#include "core/types.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/product_tasks.cuh"
#include "kernels/cuda/product_tma_results.cuh"
#include "kernels/cuda/shared_matrix.cuh"

// Each processor has one block, which takes tile after tile. In it one thread, the producer, has
// the TMA fill a ring of slabs, and a warpgroup for each 64 rows consumes them. Tokens are an MMA's
// first factor, so a tile may have as few as 16 rows of weights, and small batches still fill the
// card.
namespace samestep::cuda {
namespace product {
namespace {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 64;
constexpr int kSharedBytes = 227 << 10;
constexpr int kLongestRing = 16;
constexpr int kPrefetchedSlabs = 8;
constexpr int kTmaRowTilesInGroup = 16;  // A wave of the largest tiles is then about square.

// One factor's matrix times the other's, which is zero outside these rows and columns.
struct Term {
  TensorMap inputs;
  TensorMap weights;
  int first_row, end_row;
  int first_column, end_column;
};

// The weights, if there are any, and then each adapter.
struct Plan {
  Term terms[1 + kMostBands];
  int term_count;
  int row_tiles, column_tiles;
  int input_lines;  // Copied into each slab. With few rows, the others hold whatever they held.
  int stages;
};

struct Tile {
  int first_row;
  int first_output;
};

// A thread's place in the ring.
template <TileShape kShape>
class Ring {
 public:
  static constexpr int kSlabSize = (kShape.rows + kShape.columns) * kLineBytes;
  static constexpr int kStageSize = kSlabSize + 2 * sizeof(Barrier);

  __device__ __forceinline__ explicit Ring(int stages) : stages_(stages) {}

  __device__ __forceinline__ uint8_t* line(int line) const {
    return dynamic_shared<uint8_t>() + (stage_ * kSlabSize + line * kLineBytes);
  }
  __device__ __forceinline__ Barrier* full() const {
    const int end_of_slabs = stages_ * kSlabSize;
    return reinterpret_cast<Barrier*>(dynamic_shared<uint8_t>() + end_of_slabs) + stage_;
  }
  __device__ __forceinline__ Barrier* empty() const { return full() + stages_; }

  __device__ __forceinline__ void wait_until_full() const { wait_for_phase(full(), lap_); }
  // The first lap waits for nothing.
  __device__ __forceinline__ void wait_until_empty() const { wait_for_phase(empty(), lap_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    lap_ ^= 1;
  }

 private:
  int stages_;
  int stage_ = 0;
  int lap_ = 0;
};

template <TileShape kShape, int kHalves>
class Block {
 public:
  static constexpr int kConsumers = kShape.rows / kGroupRows;

  __device__ __forceinline__ Block(const Product& product, const Plan& plan)
      : product_(product), plan_(plan), ring_(plan.stages) {}

  __device__ __forceinline__ void prepare() const {
    Ring<kShape> ring = ring_;
    for (int stage = 0; stage < plan_.stages; ++stage, ring.advance()) {
      init_barrier(ring.full(), 1);
      init_barrier(ring.empty(), 4 * kConsumers);
    }
    publish_to_warpgroups();
  }

  // The first weights can leave memory while the kernel before this one ends.
  __device__ __forceinline__ void prefetch() const {
    const Term& term = plan_.terms[0];
    prefetch_map(term.inputs);
    prefetch_map(term.weights);
    const Tile tile = tile_at(blockIdx.x);
    if (tile.first_row > 0) return;
    const int end = min(term.end_column, kPrefetchedSlabs * kLineValues);
    for (int column = 0; column < end; column += kLineValues) {
      for (int half = 0; half < kHalves; ++half)
        prefetch_box(term.weights, weight_row(tile, half), column);
    }
  }

  __device__ __forceinline__ void produce() {
    for_each_tile([&](const Tile& tile) {
      for_each_slab(tile, [&](const Term& term, int column) {
        ring_.wait_until_empty();
        arrive_expecting(ring_.full(), (plan_.input_lines + kShape.columns) * kLineBytes);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          copy_box(ring_.line(kShape.rows + half * kOutputs), term.weights,
                   weight_row(tile, half) - term.first_row, column - term.first_column,
                   ring_.full());
        }
        copy_box(ring_.line(0), term.inputs, tile.first_row, column, ring_.full());
        ring_.advance();
      });
    });
  }

  __device__ __forceinline__ void consume(int group) {
    for_each_tile([&](const Tile& tile) {
      int slabs = 0;
      for_each_term(tile, [&](const Term& term) {
        slabs += (term.end_column - 1) / kLineValues - term.first_column / kLineValues + 1;
      });
      Sums sums = {};
      Barrier* in_use = nullptr;
#pragma unroll 1
      for (; slabs > 0; --slabs, ring_.advance()) {
        start_mmas(sums, group);
        finish_warpgroup_mmas<1>(sums);
        if (in_use != nullptr && lane_index() == 0) arrive(in_use);
        in_use = ring_.empty();
      }
      finish_warpgroup_mmas(sums);
      if (in_use != nullptr && lane_index() == 0) arrive(in_use);
      const int first_row = tile.first_row + group * kGroupRows + warp_index() % 4 * 16;
      WarpResults<kTiles, kHalves>(product_, sums, first_row, tile.first_output).store();
    });
  }

 private:
  static constexpr int kOutputs = kShape.columns / kHalves;
  static constexpr int kTiles = kShape.columns / 8;
  using Sums = float[kTiles][4];

  __device__ __forceinline__ void start_mmas(Sums& sums, int group) const {
    const SharedMatrix<kShape.rows + kShape.columns> slab{ring_.line(0)};
    const uint64_t inputs = slab.descriptor(group * kGroupRows);
    const uint64_t weights = slab.descriptor(kShape.rows);
    ring_.wait_until_full();
    begin_warpgroup_mmas(sums);
#pragma unroll
    for (int column = 0; column < kLineValues; column += 16)
      warpgroup_mma<false>(sums, inputs + slab.step(column), weights + slab.step(column), 1);
    commit_warpgroup_mmas();
  }

  __device__ __forceinline__ Tile tile_at(int index) const {
    const auto [row_tile, column_tile] =
        grouped_tile(index, plan_.row_tiles, {plan_.column_tiles, kTmaRowTilesInGroup});
    return {row_tile * kShape.rows, column_tile * kOutputs};
  }

  __device__ __forceinline__ int weight_row(const Tile& tile, int half) const {
    return half * product_.outputs + tile.first_output;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < plan_.row_tiles * plan_.column_tiles; index += gridDim.x)
      visit(tile_at(index));
  }

  // It leaves out those that would add only zeros, which change no bit.
  template <class Visit>
  __device__ __forceinline__ void for_each_term(const Tile& tile, const Visit& visit) const {
#pragma unroll 1
    for (int index = 0; index < plan_.term_count; ++index) {
      const Term& term = plan_.terms[index];
      const auto meets = [&](int half) {
        const int row = weight_row(tile, half);
        return row < term.end_row && row + kOutputs > term.first_row;
      };
      if (meets(0) || meets(kHalves - 1)) visit(term);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_slab(const Tile& tile, const Visit& visit) const {
    for_each_term(tile, [&](const Term& term) {
      const int first = term.first_column / kLineValues * kLineValues;
#pragma unroll 1
      for (int column = first; column < term.end_column; column += kLineValues) visit(term, column);
    });
  }

  const Product& product_;
  const Plan& plan_;
  Ring<kShape> ring_;
};

constexpr int threads_of(int rows) { return (1 + rows / kGroupRows) * kGroupThreads; }

template <int kRows, int kColumns, int kHalves>
__global__ void __launch_bounds__(threads_of(kRows), 1)
    tma_product_kernel(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
  if (!has_warpgroup_mma()) return;
  // Three warpgroups have 168 registers each, which is too few for the widest tiles' sums.
  constexpr bool kMovesRegisters = kRows > kGroupRows;
  Block<TileShape{kRows, kColumns}, kHalves> block(product, plan);
  if (threadIdx.x == 0) block.prepare();
  if (threadIdx.x == kWarpSize) block.prefetch();
  __syncthreads();
  wait_for_earlier_kernels();
  const int group = warpgroup_index();
  if (group == 0) {
    if constexpr (kMovesRegisters) shrink_registers<40>();
    if (threadIdx.x == 0) block.produce();
  } else {
    if constexpr (kMovesRegisters) grow_registers<232>();
    block.consume(group - 1);
  }
}

Plan plan_of(const Product& product, TileShape shape, int stages) {
  Plan plan{.terms = {},
            .term_count = 0,
            .row_tiles = static_cast<int>(ceil_div(product.rows, shape.rows)),
            .column_tiles = static_cast<int>(ceil_div(matrix_rows(product), shape.columns)),
            .input_lines = std::min<int>(round_up(product.rows, 8), shape.rows),
            .stages = stages};
  const auto add = [&](const Factor& inputs, int depth, const Band& band, int stride) {
    const int box_rows = shape.columns / rows_per_output(product);
    plan.terms[plan.term_count++] = {
        tensor_map(inputs.values, product.rows, depth, inputs.stride, plan.input_lines),
        tensor_map(band.values, band.rows, band.columns, stride, box_rows),
        band.first_row,
        band.first_row + band.rows,
        band.first_column,
        band.first_column + band.columns};
  };
  const auto* weights = static_cast<const uint16_t*>(product.weights.values);
  if (product.depth > 0) {
    add(product.inputs, product.depth, {weights, 0, matrix_rows(product), 0, product.depth},
        product.weights.stride);
  }
  for (const Band& band : product.adapter.bands) {
    if (band.rows > 0) add(product.adapter.inputs, product.adapter.depth, band, band.columns);
  }
  return plan;
}

template <size_t kIndex = 0>
void launch_shape(const Product& product, TileShape shape, int64_t processors, Stream stream) {
  if constexpr (kIndex == kTmaShapes.size()) {
    throw std::invalid_argument("No TMA product has these tiles.");
  } else {
    constexpr TileShape kShape = kTmaShapes[kIndex];
    if (shape.rows != kShape.rows || shape.columns != kShape.columns)
      return launch_shape<kIndex + 1>(product, shape, processors, stream);
    const int stages = std::min(kSharedBytes / Ring<kShape>::kStageSize, kLongestRing);
    const Plan plan = plan_of(product, shape, stages);
    launch_early(rows_per_output(product) == 2 ? tma_product_kernel<kShape.rows, kShape.columns, 2>
                                               : tma_product_kernel<kShape.rows, kShape.columns, 1>,
                 std::min(int64_t{plan.row_tiles} * plan.column_tiles, processors),
                 threads_of(shape.rows), stages * Ring<kShape>::kStageSize, stream, product, plan);
  }
}

}  // namespace
}  // namespace product

void multiply_with_tma(const Product& product, TileShape shape, int64_t processors, Stream stream) {
  if (product.rows > 0 && product.outputs > 0)
    product::launch_shape(product, shape, processors, stream);
}

}  // namespace samestep::cuda
