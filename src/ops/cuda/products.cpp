#include "ops/cuda/products.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "kernels/cuda/product_tiles.h"

namespace samestep::cuda {
namespace {

int narrowed(int64_t size) { return c10::checked_convert<int>(size, "a product's size"); }

bool is_readable(const Weight& weight) {
  return weight.format != WeightFormat::kFloat32 && weight.values.stride(-1) == 1 &&
         weight.values.stride(-2) * value_bytes(weight.format) % 16 == 0 &&
         weight.values.numel() / weight.shape.back() <= INT32_MAX;
}

const uint16_t* bf16_of(const Weight& weight) {
  return static_cast<const uint16_t*>(weight.values.const_data_ptr());
}

}  // namespace

Tensor padded_bf16(const Tensor& rows) {
  const Tensor rounded = plain_bf16(rows);
  const int64_t missing = round_up(rows.size(1), kRowMultiple) - rows.size(1);
  return missing == 0 ? rounded : at::constant_pad_nd(rounded, {0, missing});
}

Factor factor_of(const Tensor& values, bool is_by_token) {
  // A contiguous tensor of one row may have any stride.
  const int64_t stride = values.is_contiguous() ? values.size(-1) : values.stride(-2);
  return {values.const_data_ptr(), nullptr, narrowed(round_up(stride, kRowMultiple)), is_by_token};
}

ExpertTiles square_tiles() {
  return {kSquareTile, kSquareTile, slab_depth(WeightFormat::kBfloat16), kRowTilesInGroup, 3};
}

bool Products::take(const Linear& layer) {
  const auto is_bf16 = [](const Weight& weight) {
    return weight.format == WeightFormat::kBfloat16 && is_readable(weight);
  };
  return is_readable(layer.weight) && std::ssize(layer.adapters) <= kMostBands &&
         std::ranges::all_of(layer.adapters, is_bf16, &AdapterWeights::a) &&
         std::ranges::all_of(layer.adapters, is_bf16, &AdapterWeights::b);
}

ExpertTiles Products::fit(const Platform& platform, ExpertTiles tiles, WeightFormat format) {
  if (!platform.may_use_warpgroups()) tiles.rows = tiles.columns = kSquareTile;
  return fit_tiles(tiles, format, platform.card.shared_bytes);
}

int64_t Products::rows_of_each(const Weight& stack) const {
  return stack.values.numel() / stack.shape.back() / std::max(buckets_.experts, 1);
}

int64_t Products::outputs_of(const Linear& layer) const {
  return rows_of_each(layer.weight) / (layer.activation ? first_projections(*layer.activation) : 1);
}

void Products::run(Product product, int64_t matrix_rows) const {
  product.rows = narrowed(rows_);
  product.buckets = buckets_;
  const int64_t processors = platform_.card.processors;
  if (platform_.has_on_hopper(Path::kTmaProducts) && suits_tma(product)) {
    const int64_t depth = product.depth + product.adapter.depth;
    const TileShape shape = tma_shape_.value_or(tma_shape(rows_, matrix_rows, depth, processors));
    return platform_.kernels.multiply_with_tma(product, shape, processors, platform_.stream());
  }
  ExpertTiles tiles = tiles_.value_or(dense_tiles(product.format, rows_, matrix_rows, processors));
  if (product.depth == 0) tiles.columns = kTileShapes.front().columns;  // Ranks are small.
  tiles = fit(platform_, tiles, product.format);
  TORCH_INTERNAL_ASSERT(!tiles_ || tiles.rows == tiles_->rows);
  platform_.kernels.multiply(product, tiles, platform_.may_use_warpgroups(), platform_.stream());
}

Quantised Products::quantised(const Rows& x, WeightFormat format) const {
  const Tensor values = plain(x.values);
  Quantised rounded = Quantised::empty(values.sizes(), format, values.device());
  const bool is_sorted = tiles_ && !x.is_by_token;
  platform_.kernels.quantise_rows(
      {format, values.size(0), values.size(1), platform_.data<void>(values),
       values.scalar_type() == at::kFloat, platform_.data<uint8_t>(rounded.codes),
       platform_.data<void>(rounded.scales), is_sorted ? buckets_.row_count() : nullptr},
      platform_.stream());
  return rounded;
}

Tensor Products::narrow(const Rows& x, std::span<const AdapterWeights> adapters) const {
  const Tensor inputs = padded_bf16(x.values);
  Product product{.adapter = {factor_of(inputs, x.is_by_token), narrowed(inputs.size(1))}};
  for (Band* band = product.adapter.bands; const AdapterWeights& adapter : adapters) {
    const int rank = narrowed(rows_of_each(adapter.a));
    *band++ = {bf16_of(adapter.a), product.outputs, rank, 0, product.adapter.depth, adapter.scale};
    product.outputs += round_up(rank, kRowMultiple);
  }
  Tensor results = platform_.empty({rows_, product.outputs}, at::kBFloat16);
  product.results = platform_.data<void>(results);
  run(product, product.outputs);
  return results;
}

Projected Products::project(const Rows& x, const Linear& layer, const Tensor& residual,
                            Tensor results) const {
  const Weight& weight = layer.weight;
  const Quantised inputs = is_quantised(weight.format)
                               ? quantised(x, weight.format)
                               : Quantised{weight.format, padded_bf16(x.values), {}};
  Projected kept{std::move(results), {}, {}};
  if (layer.activation && c10::GradMode::is_enabled())
    kept.preactivations = platform_.empty({rows_, rows_of_each(weight)}, at::kBFloat16);
  Product product{.format = weight.format,
                  .outputs = narrowed(outputs_of(layer)),
                  .depth = narrowed(weight.shape.back()),
                  .inputs = factor_of(inputs.codes, x.is_by_token),
                  .weights = factor_of(weight.values),
                  .bias = platform_.data(layer.bias.values),
                  .activation = layer.activation,
                  .residual = platform_.data(residual),
                  .results = platform_.data<void>(kept.results),
                  .is_fp32 = kept.results.scalar_type() == at::kFloat,
                  .preactivations = platform_.data<uint16_t>(kept.preactivations)};
  product.inputs.scales = platform_.data<void>(inputs.scales);
  product.weights.scales = platform_.data<void>(weight.scales);
  if (!layer.adapters.empty()) {
    kept.narrow =
        narrow(is_quantised(weight.format) ? x : Rows{inputs.codes, x.is_by_token}, layer.adapters);
    product.adapter.inputs = factor_of(kept.narrow);
  }
  for (Band* band = product.adapter.bands; const AdapterWeights& adapter : layer.adapters) {
    const int columns = factor_of(adapter.b.values).stride;
    *band++ = {bf16_of(adapter.b), narrowed(adapter.first_output),
               narrowed(rows_of_each(adapter.b)), product.adapter.depth, columns};
    product.adapter.depth += columns;
  }
  run(product, rows_of_each(weight));
  return kept;
}

}  // namespace samestep::cuda
