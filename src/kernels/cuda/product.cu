#include "kernels/cuda/product.h"

#include <stdexcept>

#include "core/types.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/product_pipeline.cuh"
#include "kernels/cuda/product_results.cuh"
#include "kernels/cuda/product_sums.cuh"
#include "kernels/cuda/product_tasks.cuh"
#include "kernels/cuda/product_tiles.h"

// A block multiplies one tile of rows by some of the weights.
namespace samestep::cuda {
namespace product {
namespace {

template <WeightFormat kFormat, TileShape kShape>
__device__ __forceinline__ auto rows_fetcher(const Factor& inputs, const Product& product,
                                             const Task& task) {
  return Fetcher<kFormat, kShape.rows, kShape.threads()>(
      [&](int line) { return input_row(inputs, product.buckets, task.tile, line); });
}

template <WeightFormat kFormat, class TensorCores>
__device__ __forceinline__ void add_weights(TensorCores& cores, const Product& product,
                                            const Task& task, const Pipeline& pipeline) {
  constexpr TileShape kShape = TensorCores::kShape;
  const Fetcher<kFormat, kShape.columns, kShape.threads()> weights([&](int line) {
    return task.tile.expert * matrix_rows(product) +
           weight_row(product, task, TensorCores::kShape.columns, line);
  });
  const auto inputs = rows_fetcher<kFormat, kShape>(product.inputs, product, task);
  add_term<kFormat>(
      cores, pipeline, product.depth, task.tile.rows, [&](int slab, const Slab& into) {
        weights.fetch(product.weights, product.depth, slab, TensorCores::kShape.columns,
                      into.first);
        inputs.fetch(product.inputs, product.depth, slab, task.tile.rows, into.second);
      });
}

// Null where the bands' matrix is zero.
__device__ inline const uint16_t* chunk_in_bands(const AdapterTerm& adapter, int expert, int row,
                                                 int column) {
  const uint16_t* chunk = nullptr;
#pragma unroll
  for (const Band& band : adapter.bands) {
    const int within = column - band.first_column;
    if (!has_row(band, row) || within < 0 || within >= band.columns) continue;
    chunk =
        band.values + int64_t{expert * band.rows + row - band.first_row} * band.columns + within;
  }
  return chunk;
}

// Every tile takes the whole term, zeros included, so that no bit depends on the tiles.
template <class TensorCores>
__device__ __forceinline__ void add_adapters(TensorCores& cores, const Product& product,
                                             const Task& task, const Pipeline& pipeline) {
  constexpr WeightFormat kBf16 = WeightFormat::kBfloat16;
  const AdapterTerm& adapter = product.adapter;
  const auto inputs = rows_fetcher<kBf16, TensorCores::kShape>(adapter.inputs, product, task);
  add_term<kBf16>(cores, pipeline, adapter.depth, task.tile.rows, [&](int slab, const Slab& into) {
    constexpr TileShape kShape = TensorCores::kShape;
    const int chunk = threadIdx.x % kChunks;
#pragma unroll 1
    for (int line = threadIdx.x / kChunks; line < kShape.columns;
         line += kShape.threads() / kChunks) {
      const uint16_t* from =
          chunk_in_bands(adapter, task.tile.expert, weight_row(product, task, kShape.columns, line),
                         slab * kLineValues + chunk * kChunkValues);
      copy_async_16(into.first.values.chunk(line, chunk),
                    from != nullptr ? from : adapter.inputs.values, from != nullptr);
    }
    inputs.fetch(adapter.inputs, adapter.depth, slab, task.tile.rows, into.second);
  });
}

template <int kColumns, class Staged>
__device__ __forceinline__ void store_results(const Product& product, const Task& task,
                                              const Staged& staged) {
  const int columns = kColumns / rows_per_output(product);
  const int column = Staged::own_column(columns);
  const int output = task.column_tile * columns + column;
  const int64_t width = product.outputs;
  if (output >= width) return;
  const float scale = scale_at(product.adapter, output);
  const auto biased = [&](int row, int half) {
    Quad sums = staged.at(row, half * columns + column) * scale;
    const int matrix = task.tile.expert * rows_per_output(product) + half;
    if (product.bias != nullptr)
      sums = sums + load_quad(product.bias + matrix * width, output, width);
    if (product.preactivations == nullptr) return sums;
    const int64_t kept = int64_t{task.tile.first_row + row} * rows_per_output(product) + half;
    store_quad(product.preactivations + kept * width, output, width, sums);
    return sums;
  };
  const auto start_of = [&](int row) { return (task.tile.first_row + row) * width; };
  const auto residual = [&](int row) {
    return product.residual != nullptr ? load_quad(product.residual + start_of(row), output, width)
                                       : Quad{};
  };
  Staged::for_each_row(task.tile.rows, columns, residual, [&](int row, const Quad& addend) {
    Quad y = biased(row, 0);
    if (rows_per_output(product) == 2) y = map_quads(glu_of(product), y, biased(row, 1));
    if (product.activation == Activation::kSquaredRelu) y = map_quads(squared_relu, y);
    const auto store_in = [&](auto* to) {
      store_quad(to + start_of(row), output, width, y + addend);
    };
    product.is_fp32 ? store_in(static_cast<float*>(product.results))
                    : store_in(static_cast<uint16_t*>(product.results));
  });
}

template <WeightFormat kFormat, int kRows, int kColumns, bool kMayUseWarpgroups>
__global__ void __launch_bounds__(TileShape{kRows, kColumns}.threads(),
                                  fewest_blocks(kFormat, {kRows, kColumns},
                                                kMayUseWarpgroups&& has_warpgroup_mma()))
    product_kernel(const __grid_constant__ Product product, Grid grid, Pipeline pipeline) {
  wait_for_earlier_kernels();
  const Task task = find_task(product.buckets, grid, product.rows, kRows);
  if (task.tile.rows == 0) return;
  with_tensor_cores<Form{{kRows, kColumns}}, kMayUseWarpgroups>([&](auto cores) {
    add_weights<kFormat>(cores, product, task, pipeline);
    if (product.adapter.depth > 0) {
      __syncthreads();
      add_adapters(cores, product, task, pipeline);
    }
    using Staged = StagedSums<kRows, kColumns, TileShape{kRows, kColumns}.threads()>;
    store_results<kColumns>(product, task, Staged(cores.sums, /*are_rows_second=*/true));
  });
}

using Kernel = void (*)(Product, Grid, Pipeline);

template <WeightFormat kFormat, size_t kIndex = 0>
Kernel kernel_for(const ExpertTiles& tiles, bool may_use_warpgroups) {
  if constexpr (kIndex == kTileShapes.size()) {
    return nullptr;
  } else {
    constexpr TileShape kShape = kTileShapes[kIndex];
    // MXFP8 would have to wait for each asynchronous MMA in turn, to scale it.
    constexpr bool kGains = kFormat != WeightFormat::kMxFp8;
    if constexpr (kShape.is_compiled_for(kFormat)) {
      if (tiles.rows == kShape.rows && tiles.columns == kShape.columns) {
        if (may_use_warpgroups) return product_kernel<kFormat, kShape.rows, kShape.columns, kGains>;
        const bool is_square = tiles.rows == kSquareTile && tiles.columns == kSquareTile;
        return is_square ? product_kernel<kFormat, kSquareTile, kSquareTile, false> : nullptr;
      }
    }
    return kernel_for<kFormat, kIndex + 1>(tiles, may_use_warpgroups);
  }
}

Kernel kernel_for(WeightFormat format, const ExpertTiles& tiles, bool may_use_warpgroups) {
  using enum WeightFormat;
  if (format == kFloat32 || fit_tiles(tiles, format, INT32_MAX) != tiles) return nullptr;
  if (format == kBlockFp8) return kernel_for<kBlockFp8>(tiles, may_use_warpgroups);
  if (format == kMxFp8) return kernel_for<kMxFp8>(tiles, may_use_warpgroups);
  return kernel_for<kBfloat16>(tiles, may_use_warpgroups);
}

}  // namespace
}  // namespace product

void multiply(const Product& args, const ExpertTiles& tiles, bool may_use_warpgroups,
              Stream stream) {
  const product::Kernel kernel = product::kernel_for(args.format, tiles, may_use_warpgroups);
  if (kernel == nullptr) throw std::invalid_argument("No CUDA product has these tiles.");
  const int64_t row_tiles =
      args.buckets.tiles != nullptr ? args.buckets.most_tiles : ceil_div(args.rows, tiles.rows);
  const int64_t column_tiles = ceil_div(product::matrix_rows(args), tiles.columns);
  if (row_tiles * column_tiles > INT32_MAX) throw std::length_error("A CUDA product is too large.");
  launch_early(
      kernel, row_tiles * column_tiles, shape_of(tiles).threads(),
      shared_bytes_of(tiles, args.format), stream, args,
      {static_cast<int>(column_tiles), static_cast<int>(tiles.group)},
      {static_cast<int>(tiles.stages), static_cast<int>(tiles.depth / slab_depth(args.format))});
}

}  // namespace samestep::cuda
