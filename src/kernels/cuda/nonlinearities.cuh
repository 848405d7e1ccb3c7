#pragma once

#include "kernels/arguments.h"
#include "kernels/cuda/device.cuh"

namespace samestep::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float silu(float x) { return x / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// SiLU and GELU are both x sigmoid(x (linear + cubic x^2)).
struct Glu {
  __device__ explicit Glu(Activation activation)
      : linear(activation == Activation::kGeGlu ? kGeluLinear : 1),
        cubic(activation == Activation::kGeGlu ? kGeluCubic : 0) {}

  __device__ float logit(float gate) const { return gate * fmaf(gate * cubic, gate, linear); }
  __device__ float operator()(float gate, float up) const {
    return __fdividef(gate, 1 + __expf(-logit(gate))) * up;
  }
  // Of the activated gate, given the sigmoid of its logit.
  __device__ float slope(float gate, float open) const {
    return open * (1 + gate * fmaf(3 * cubic * gate, gate, linear) * (1 - open));
  }

  float linear, cubic;
};

__device__ __forceinline__ float squared_relu(float up) { return up < 0 ? 0 : up * up; }

}  // namespace samestep::cuda
