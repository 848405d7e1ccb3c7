#pragma once

#include "core/random.h"
#include "ops/backend.h"
#include "ops/checks/self_check.h"

namespace samestep {

// A fixed series of random inputs for a check, on a backend's device. They do not come from torch's
// generator, whose stream belongs to the user.
class CheckInputs {
 protected:
  // Activations are rounded to `grid`, so that two backends can be given the same values.
  CheckInputs(const Backend& backend, const CheckSizes& sizes, at::ScalarType grid)
      : ops_(backend),
        sizes_(sizes),
        rows_(sizes.prompt_rows + 2 * sizes.continuation_rows),
        grid_(grid),
        key_(sizes.seed) {}

  double uniform() { return key_.child(draws_++).uniform(); }
  // From -1 to 1.
  Tensor random_on_host(at::IntArrayRef shape);
  Tensor random(at::IntArrayRef shape) { return ops_.upload(random_on_host(shape)); }
  Tensor as_activations(const Tensor& x) const { return x.to(grid_).to(ops_.activation_type()); }
  Tensor activations(at::IntArrayRef shape, double size = 1) {
    return as_activations(random(shape).mul(size));
  }

  // Rows of queries, keys and values.
  Tensor random_heads(int64_t rows);

  // For a product, and for any other op. Each has a gradient, which backward must add to.
  Weight matrix(at::IntArrayRef shape, std::optional<Precision> precision = {});
  Weight held(at::IntArrayRef shape);
  MambaWeights mamba_weights();
  DeltaWeights delta_weights();
  // With a bias, and with adapters of ranks 3 and 8 on its first third and its last.
  Linear adapted_layer(Weight weight, std::optional<Activation> activation);
  void add_adapters(ExpertWeights& weights);

  // Ascending in each row. The first expert is left idle, if the others are enough.
  Tensor random_choices();

  const Backend& ops_;
  const CheckSizes& sizes_;
  int64_t rows_;
  std::vector<Tensor> gradients_;  // Of the weights made so far.

 private:
  Weight trained(at::IntArrayRef shape);

  at::ScalarType grid_;
  RandomKey key_;
  int64_t draws_ = 0;
};

}  // namespace samestep
