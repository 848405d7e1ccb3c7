#include "ops/cuda/sorted_choices.h"

namespace samestep::cuda {

ExpertLayers::ExpertLayers(const ExpertWeights& weights)
    : up{weights.up, weights.up_bias, {}, weights.activation},
      down{weights.down, weights.down_bias},
      held(weights.held()),
      all_experts(held.size * weights.shares) {
  if (weights.up_adapter) up.adapters = {*weights.up_adapter};
  if (weights.down_adapter) down.adapters = {*weights.down_adapter};
}

bool SortedChoices::take(const Routes& routes, const ExpertLayers& layers) {
  const int64_t hidden = layers.up.weight.shape[2];
  const int64_t width = layers.down.weight.shape[2];
  return Products::take(layers.up) && Products::take(layers.down) &&
         layers.up.weight.format == layers.down.weight.format && hidden % kRowMultiple == 0 &&
         width % kRowMultiple == 0 && layers.held.size <= kMostExperts &&
         routes.ids.numel() <= INT32_MAX / 2 &&
         supports(
             SumRows{.top_k = routes.ids.size(1), .width = hidden, .experts = layers.all_experts});
}

SortedChoices::SortedChoices(const Platform& platform, const Routes& routes,
                             const ExpertLayers& layers, const ExpertTiles& tiles)
    : platform_(platform), routes_(routes), layers_(layers), tiles_(tiles) {
  const Choices choices{platform.data<int64_t>(routes.ids),
                        routes.ids.size(0),
                        routes.ids.size(1),
                        layers.held.begin,
                        layers.held.size,
                        most_rows(),
                        tiles.rows};
  scratch_ = platform.empty({scratch_bytes(choices)}, at::kByte);
  buckets_ =
      platform.kernels.sort_choices(choices, platform.data<void>(scratch_), platform.stream());
}

Tensor SortedChoices::sum_by_token(const Tensor& rows, const Tensor& weights,
                                   const Tensor& residual, at::ScalarType type) const {
  Tensor sums = platform_.empty({routes_.ids.size(0), rows.size(1)}, type);
  platform_.kernels.sum_rows({.rows = platform_.data<uint16_t>(rows),
                              .are_rows_fp32 = false,
                              .indices = buckets_.rows,
                              .ids = platform_.data<int64_t>(routes_.ids),
                              .weights = platform_.data(weights),
                              .residual = platform_.data(residual),
                              .sums = platform_.data<void>(sums),
                              .are_sums_fp32 = type == at::kFloat,
                              .tokens = sums.size(0),
                              .top_k = routes_.ids.size(1),
                              .width = sums.size(1),
                              .experts = layers_.all_experts,
                              .first_id = layers_.held.begin,
                              .end_id = layers_.held.end()},
                             platform_.stream());
  return sums;
}

}  // namespace samestep::cuda
