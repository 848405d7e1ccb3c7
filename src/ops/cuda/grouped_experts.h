#pragma once

#include "ops/backend.h"
#include "ops/cuda/products.h"

namespace samestep::cuda {

// A layer's experts on LibTorch's grouped matmul. It never synchronises to learn how many rows an
// expert has. Its tensors must be detached from autograd.
class GroupedExperts {
 public:
  static bool takes(const Routes& routes, const ExpertWeights& weights);

  // `ops` supplies the activation and the sums.
  GroupedExperts(const Backend& ops, const Products& products, const Routes& routes,
                 const ExpertWeights& weights);

  Tensor forward(const Tensor& x) const;
  // Adds to the weights' gradients, and returns those of x and of the routes' weights. It computes
  // the first product again, so the forward pass need keep nothing, and may be any kernel's.
  std::vector<Tensor> backward(const Tensor& x, const Tensor& dy) const;

 private:
  // These take grouped rows in BF16, and add to the last argument, which is in FP32. The second
  // also adds to the adapter's gradients.
  void add_term(const ExpertAdapter& adapter, const Tensor& x, const Tensor& y) const;
  void differentiate(const ExpertAdapter& adapter, const Tensor& x, const Tensor& dy,
                     const Tensor& dx) const;
  Tensor wide_product(const Tensor& a, const Tensor& b) const;
  Tensor product(const Tensor& a, const Tensor& b) const;
  Tensor by_expert(const Tensor& stack) const;
  void add_to_gradient(const Weight& weight, const Tensor& d_outputs, const Tensor& inputs,
                       float scale = 1) const;
  // From a row for each token to the grouped rows.
  Tensor spread(const Tensor& values) const;
  // And back, in FP32. The shares are as the routes' weights, or undefined for all 1.
  Tensor sum_by_token(const Tensor& rows, const Tensor& shares) const;

  const Backend& ops_;
  Products products_;
  const Routes& routes_;
  const ExpertWeights& weights_;
  Tensor absent_;   // [tokens, top_k]
  Tensor choices_;  // Each grouped row's choice. One past the last means a row of zeros.
  Tensor places_;   // [tokens, top_k]: the grouped row of each choice that is present.
  Tensor ends_;
};

}  // namespace samestep::cuda
