#pragma once

#include <algorithm>

#include "ops/cuda/products.h"

namespace samestep::cuda {

// The two products of a layer's experts, each as a stack of linear layers.
struct ExpertLayers {
  explicit ExpertLayers(const ExpertWeights& weights);

  Linear up;
  Linear down;
  Interval held;
  int64_t all_experts;
};

// A batch's choices of the experts that are held, in rows that are sorted by expert.
class SortedChoices {
 public:
  static bool take(const Routes& routes, const ExpertLayers& layers);

  // The routes must be plain, and the tiles must fit.
  SortedChoices(const Platform& platform, const Routes& routes, const ExpertLayers& layers,
                const ExpertTiles& tiles);

  const Buckets& buckets() const { return buckets_; }
  Products products() const { return {platform_, most_rows(), buckets_, tiles_}; }
  Tensor new_rows(int64_t width, at::ScalarType type = at::kBFloat16) const {
    return platform_.empty({most_rows(), width}, type);
  }

  // Each token's BF16 rows, times their weights and plus the residual where those are defined.
  Tensor sum_by_token(const Tensor& rows, const Tensor& weights, const Tensor& residual,
                      at::ScalarType type) const;

 private:
  int64_t most_rows() const {
    return routes_.ids.size(0) * std::min(routes_.ids.size(1), layers_.held.size);
  }

  const Platform& platform_;
  const Routes& routes_;
  const ExpertLayers& layers_;
  ExpertTiles tiles_;
  Tensor scratch_;
  Buckets buckets_;
};

// The experts' backward pass. It adds to their weights' gradients, and returns those of x, in this
// type, and of the routes' weights.
Gradients differentiate_experts(const Platform& platform, const Tensor& x, at::ScalarType type,
                                const Routes& routes, const ExpertLayers& layers,
                                const Tensor& preactivations, const Tensor& dy);

}  // namespace samestep::cuda
