#pragma once

#include "kernels/arguments.h"
#include "kernels/cuda/device.cuh"

namespace samestep::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float silu(float x) { return x / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Every activation with gates is g sigmoid(g (linear + cubic g^2)) u, where g and u may be clamped.
// The comparisons let a NaN through, as fminf would not.
struct Glu {
  __device__ explicit Glu(Activation activation)
      : clamps(activation == Activation::kClampedSwiGlu),
        linear(activation == Activation::kGeGlu ? kGeluLinear
               : clamps                         ? kClampedSlope
                                                : 1),
        cubic(activation == Activation::kGeGlu ? kGeluCubic : 0) {}

  __device__ bool is_above_limit(float x) const { return clamps && x > kClampedLimit; }
  __device__ float gate_of(float sum) const { return is_above_limit(sum) ? kClampedLimit : sum; }
  __device__ float up_of(float sum) const { return clamps ? 1 - gate_of(-gate_of(sum)) : sum; }

  __device__ float logit(float gate) const { return gate * fmaf(gate * cubic, gate, linear); }
  __device__ float operator()(float gate_sum, float up_sum) const {
    const float gate = gate_of(gate_sum);
    return __fdividef(gate, 1 + __expf(-logit(gate))) * up_of(up_sum);
  }
  // Of the activated gate, given the sigmoid of its logit.
  __device__ float slope(float sum, float open) const {
    if (is_above_limit(sum)) return 0;
    return open * (1 + sum * fmaf(3 * cubic * sum, sum, linear) * (1 - open));
  }

  bool clamps;
  float linear, cubic;
};

__device__ __forceinline__ float squared_relu(float up) { return up < 0 ? 0 : up * up; }

}  // namespace samestep::cuda
