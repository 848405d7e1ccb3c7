#include "kernels/cuda/optimizer.h"

#include <cmath>

#include "core/types.h"
#include "kernels/cuda/quad.cuh"

namespace samestep::cuda {
namespace {

constexpr int kThreads = 256;

// Worked out in FP64 on the host: 1 - beta would lose half its digits in FP32.
struct Factors {
  explicit Factors(const AdamWStep& step)
      : scale(step.gradient_scale),
        decay(1 - step.learning_rate * step.weight_decay),
        rate(step.learning_rate / (1 - std::pow(step.beta1, step.count))),
        unbias(1 / std::sqrt(1 - std::pow(step.beta2, step.count))),
        beta1(step.beta1),
        beta2(step.beta2),
        rest1(1 - step.beta1),
        rest2(1 - step.beta2),
        eps(step.eps) {}

  float scale, decay, rate, unbias, beta1, beta2, rest1, rest2, eps;
};

constexpr int kTie = 1 << 15;

__device__ __forceinline__ Quad join(const AdamWArrays& arrays, int64_t at,
                                     const Quad& mean_square) {
  Quad master = load_quad(arrays.weight, at, arrays.size);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int stored = at + i < arrays.size ? arrays.distances[at + i] : 0;
    const int distance = __float_as_int(mean_square[i]) < 0 ? kTie : stored;
    master[i] = __int_as_float(__float_as_int(master[i]) + distance);
  }
  return master;
}

__device__ __forceinline__ void split(const AdamWArrays& arrays, int64_t at, const Quad& master,
                                      Quad& mean_square) {
  store_quad(arrays.weight, at, arrays.size, master);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const float rounded = unpack_bf16(pack_bf16(master[i], 0)).x;
    const int distance = __float_as_int(master[i]) - __float_as_int(rounded);
    if (distance == kTie) mean_square[i] = -mean_square[i];
    if (at + i < arrays.size) arrays.distances[at + i] = static_cast<int16_t>(distance);
  }
}

__global__ void __launch_bounds__(kThreads) adamw_kernel(Factors factors, AdamWArrays arrays) {
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kQuad;
  if (at >= arrays.size) return;
  const Quad gradient = load_quad(arrays.gradient, at, arrays.size);
  Quad mean = load_quad(arrays.mean, at, arrays.size);
  Quad mean_square = load_quad(arrays.mean_square, at, arrays.size);
  const bool is_split = arrays.master == nullptr;
  Quad master =
      is_split ? join(arrays, at, mean_square) : load_quad(arrays.master, at, arrays.size);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const float g = gradient[i] * factors.scale;
    mean[i] = fmaf(mean[i], factors.beta1, g * factors.rest1);
    mean_square[i] = fmaf(fabsf(mean_square[i]), factors.beta2, g * g * factors.rest2);
    const float spread = fmaf(sqrtf(mean_square[i]), factors.unbias, factors.eps);
    master[i] = master[i] * factors.decay - factors.rate * mean[i] / spread;
  }
  is_split ? split(arrays, at, master, mean_square)
           : store_quad(arrays.master, at, arrays.size, master);
  store_quad(arrays.mean, at, arrays.size, mean);
  store_quad(arrays.mean_square, at, arrays.size, mean_square);
  store_quad(arrays.gradient, at, arrays.size, {});
}

}  // namespace

void adamw(const AdamWStep& step, const AdamWArrays& arrays, Stream stream) {
  const int64_t blocks = ceil_div(arrays.size, int64_t{kThreads} * kQuad);
  launch(adamw_kernel, blocks, kThreads, 0, stream, Factors(step), arrays);
}

}  // namespace samestep::cuda
