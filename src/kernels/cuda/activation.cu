#include "kernels/cuda/activation.h"

#include <algorithm>

#include "core/types.h"
#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/quad.cuh"

namespace samestep::cuda {
namespace {

constexpr int kMostThreads = 256;

__device__ float relu(float x) { return x < 0 ? 0 : x; }  // Lets a NaN through, as fmaxf would not.

// These store the gradient of a row's sums from `at` on, and return their activated values.
__device__ Quad through_squared_relu(const ActivationGradient& args, int64_t row, int at,
                                     const Quad& d_inner) {
  const uint16_t* sums = args.preactivations + row * args.width;
  const Quad ups = map_quads([](float x) { return relu(x); }, load_quad(sums, at, args.width));
  store_quad(args.d_sums + row * args.width, at, args.width, ups * d_inner * 2);
  return ups * ups;
}

__device__ Quad through_glu(const ActivationGradient& args, int64_t row, int at,
                            const Quad& d_inner) {
  const int64_t both = int64_t{2} * args.width;
  const Quad gate_sums = load_quad(args.preactivations + row * both, at, args.width);
  const Quad up_sums = load_quad(args.preactivations + row * both + args.width, at, args.width);
  const Glu glu(args.activation);
  const Quad gates = map_quads([=](float x) { return glu.gate_of(x); }, gate_sums);
  const Quad ups = map_quads([=](float x) { return glu.up_of(x); }, up_sums);
  const Quad open = map_quads([=](float x) { return sigmoid(glu.logit(x)); }, gates);
  const auto slope = [=](float x, float share) { return glu.slope(x, share); };
  const auto unless_clamped = [=](float x, float d) {
    return glu.is_above_limit(fabsf(x)) ? 0 : d;
  };
  uint16_t* d_gates = args.d_sums + row * both;
  store_quad(d_gates, at, args.width, map_quads(slope, gate_sums, open) * ups * d_inner);
  store_quad(d_gates + args.width, at, args.width,
             map_quads(unless_clamped, up_sums, gates * open * d_inner));
  return gates * open * ups;
}

// A block for each row.
__global__ void __launch_bounds__(kMostThreads) activate_backward_kernel(ActivationGradient args) {
  const ExpertShares& experts = args.experts;
  const bool has_shares = experts.shares != nullptr;
  const int64_t row = blockIdx.x;
  if (has_shares && row >= *experts.buckets.row_count()) return;
  const int choice = has_shares ? experts.buckets.choices[row] : 0;
  const float share = has_shares ? experts.shares[choice] : 1;
  float d_share = 0;
  for (int at = threadIdx.x * kQuad; at < args.width; at += blockDim.x * kQuad) {
    const Quad d_inner = load_quad(args.d_inner + row * args.width, at, args.width);
    const Quad inner = first_projections(args.activation) == 2
                           ? through_glu(args, row, at, d_inner * share)
                           : through_squared_relu(args, row, at, d_inner * share);
    d_share = add_dot(inner, d_inner, d_share);
    if (has_shares) store_quad(experts.weighted + row * args.width, at, args.width, inner * share);
  }
  if (!has_shares) return;
  d_share = block_sum(d_share);
  if (threadIdx.x == 0) experts.d_shares[choice] = d_share;
}

__global__ void __launch_bounds__(kMostThreads) gate_kernel(GatedRows args) {
  wait_for_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * args.width;
  const auto open = [&](float x) {
    if (args.kind == Gate::kGelu) return x * sigmoid(Glu(Activation::kGeGlu).logit(x));
    return args.kind == Gate::kSilu ? silu(x) : sigmoid(x);
  };
  for (int at = threadIdx.x * kQuad; at < args.width; at += blockDim.x * kQuad) {
    const Quad x = load_quad(args.x + first, at, args.width);
    store_quad(args.y + first, at, args.width,
               args.is_by_row
                   ? x * open(widen(args.logits[blockIdx.x]))
                   : x * map_quads(open, load_quad(args.logits + first, at, args.width)));
  }
}

// A thread for each four values.
__global__ void __launch_bounds__(kMostThreads) soft_cap_kernel(SoftCap args) {
  wait_for_earlier_kernels();
  const int64_t first = (int64_t{blockIdx.x} * kMostThreads + threadIdx.x) * kQuad;
  if (first >= args.values) return;
  const int count = args.values - first < kQuad ? static_cast<int>(args.values - first) : kQuad;
  const Quad tanh = map_quads([&](float x) { return tanhf(x / args.cap); },
                              load_quad(args.logits + first, 0, count));
  const auto gradient = [](float y, float dy) { return dy * (1 - y * y); };
  store_quad(args.out + first, 0, count,
             args.dy == nullptr ? tanh * args.cap
                                : map_quads(gradient, tanh, load_quad(args.dy + first, 0, count)));
}

int64_t threads_for_row(int width) {
  return std::min<int64_t>(round_up(ceil_div(width, kQuad), kWarpSize), kMostThreads);
}

}  // namespace

void activate_backward(const ActivationGradient& args, Stream stream) {
  launch(activate_backward_kernel, args.rows, threads_for_row(args.width), 0, stream, args);
}

void gate(const GatedRows& args, Stream stream) {
  launch_early(gate_kernel, args.rows, threads_for_row(args.width), 0, stream, args);
}

void soft_cap(const SoftCap& args, Stream stream) {
  launch_early(soft_cap_kernel, ceil_div(args.values, int64_t{kMostThreads} * kQuad), kMostThreads,
               0, stream, args);
}

}  // namespace samestep::cuda
