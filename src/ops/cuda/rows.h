#pragma once

#include "ops/cuda/platform.h"

// The ops that take a row at a time, on our kernels both ways.
namespace samestep::cuda {

Tensor normalise(const Platform& platform, const Tensor& x, const Weight& weight, int64_t groups,
                 float eps);

// Empty weights leave out the norm, and undefined turns leave out RoPE.
struct HeadSteps {
  Weight queries;
  Weight keys;
  float eps;
  Tensor rope_table;
};

Tensor prepare_heads(const Platform& platform, const Tensor& qkv, const AttentionShape& shape,
                     const HeadSteps& steps);

Tensor apply_activation(const Platform& platform, const Tensor& x, Activation activation);

}  // namespace samestep::cuda
