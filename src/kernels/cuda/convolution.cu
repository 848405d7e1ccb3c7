#include "kernels/cuda/convolution.h"

#include "core/types.h"
#include "kernels/cuda/nonlinearities.cuh"

namespace samestep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsAhead = 8;  // Loaded at once, so that a long trunk waits for memory less often.

// One channel's convolution. Its latest input is at index 0, so that every index is a constant and
// the arrays stay in registers.
class Window {
 public:
  __device__ Window(const ConvolutionStep& args, int channel)
      : count_(args.shape.taps), bias_(args.bias == nullptr ? 0 : args.bias[channel]) {
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      if (age < count_) taps_[age] = args.taps[(channel + 1) * count_ - 1 - age];
    }
  }

  __device__ void restore(const float* window, int64_t stride) {
#pragma unroll
    for (int age = 0; age < kMostTaps - 1; ++age) {
      if (age < count_ - 1) inputs_[age] = window[(count_ - 2 - age) * stride];
    }
  }

  __device__ void save(float* window, int64_t stride) const {
#pragma unroll
    for (int age = 0; age < kMostTaps - 1; ++age) {
      if (age < count_ - 1) window[(count_ - 2 - age) * stride] = inputs_[age];
    }
  }

  __device__ float advance(float input) {
    float sum = bias_;
#pragma unroll
    for (int age = kMostTaps - 1; age >= 0; --age) {
      inputs_[age] = age == 0 ? input : inputs_[age - 1];
      if (age < count_) sum = fmaf(taps_[age], inputs_[age], sum);
    }
    return silu(sum);
  }

 private:
  int count_;
  float bias_;
  float taps_[kMostTaps] = {};
  float inputs_[kMostTaps] = {};
};

__global__ void __launch_bounds__(kThreads) convolve_kernel(ConvolutionStep args) {
  wait_for_earlier_kernels();
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= args.shape.channels) return;
  const Trunk trunk = args.trunks[blockIdx.x];
  Window convolution(args, channel);
  if (trunk.from_slot != kNoState) {
    convolution.restore(args.store + trunk.from_slot * args.shape.slot_values + channel,
                        args.shape.channels);
  }
  const int64_t end = trunk.row + trunk.rows;
  for (int64_t row = trunk.row; row < end; row += kRowsAhead) {
    float inputs[kRowsAhead];
#pragma unroll
    for (int i = 0; i < kRowsAhead; ++i) {
      inputs[i] = widen(args.inputs[min(row + i, end - 1) * args.input_stride + channel]);
    }
#pragma unroll
    for (int i = 0; i < kRowsAhead; ++i) {
      if (row + i >= end) break;
      args.out[(row + i) * args.shape.channels + channel] = convolution.advance(inputs[i]);
    }
  }
  if (trunk.to_slot != kNoState) {
    convolution.save(args.store + trunk.to_slot * args.shape.slot_values + channel,
                     args.shape.channels);
  }
}

}  // namespace

void convolve(const ConvolutionStep& args, Stream stream) {
  const dim3 grid(args.trunk_count, ceil_div(args.shape.channels, kThreads));
  launch_early(convolve_kernel, grid, kThreads, 0, stream, args);
}

}  // namespace samestep::cuda
