#pragma once

#include <optional>
#include <span>

#include "ops/backend.h"
#include "ops/cuda/platform.h"

namespace samestep::cuda {

// Tensor cores take rows in pieces of 16 bytes, so BF16 rows are padded to a multiple of this.
constexpr int64_t kRowMultiple = 8;

// The rows that a product multiplies: FP32 or BF16, and sorted by expert unless by token.
struct Rows {
  Tensor values;
  bool is_by_token = false;
};

// Detached, in BF16, and padded with zeros.
Tensor padded_bf16(const Tensor& rows);
// A matrix or a stack, whose rows may be padded.
Factor factor_of(const Tensor& values, bool is_by_token = false);

// Those of the grouped products that sum over outputs or rows.
ExpertTiles square_tiles();

// What a product leaves for the backward pass, besides its results. Either may be undefined.
struct Projected {
  Tensor results;
  Tensor preactivations;
  Tensor narrow;  // Each adapter's scale * x a^T, side by side and each padded.
};

// Launches our forward product: for the rows of a dense layer, or for those of some experts.
class Products {
 public:
  // Whether the kernel can read this layer's weights.
  static bool take(const Linear& layer);
  // The tiles that the kernel will use on this card if it is asked for these.
  static ExpertTiles fit(const Platform& platform, ExpertTiles tiles, WeightFormat format);

  Products(const Platform& platform, int64_t rows) : platform_(platform), rows_(rows) {}
  // With this shape of tile, if the TMA product runs.
  Products(const Platform& platform, int64_t rows, TileShape tma_shape)
      : platform_(platform), rows_(rows), tma_shape_(tma_shape) {}
  // The buckets must be cut for these tiles.
  Products(const Platform& platform, int64_t rows, const Buckets& buckets, const ExpertTiles& tiles)
      : platform_(platform), rows_(rows), buckets_(buckets), tiles_(tiles) {}

  // As Backend::project, into `results`. Preactivations are kept if gradients are on.
  Projected project(const Rows& x, const Linear& layer, const Tensor& residual,
                    Tensor results) const;
  Tensor narrow(const Rows& x, std::span<const AdapterWeights> adapters) const;

  // The columns of a layer's result.
  int64_t outputs_of(const Linear& layer) const;

 private:
  int64_t rows_of_each(const Weight& stack) const;
  Quantised quantised(const Rows& x, WeightFormat format) const;
  void run(Product product, int64_t matrix_rows) const;

  const Platform& platform_;
  int64_t rows_;
  Buckets buckets_ = {};
  std::optional<ExpertTiles> tiles_ = {};
  std::optional<TileShape> tma_shape_ = {};
};

}  // namespace samestep::cuda
