#pragma once

#include "kernels/cuda/device.cuh"

namespace samestep::cuda {

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float silu(float x) { return x / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

__device__ __forceinline__ float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

__device__ __forceinline__ float squared_relu(float up) { return up < 0 ? 0 : up * up; }

}  // namespace samestep::cuda
