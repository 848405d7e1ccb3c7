#pragma once

#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/recurrent_layout.h"

// The causal depthwise convolution, and its SiLU, with which a recurrent layer begins.
namespace samestep::cuda {

// A SequenceTree without branches. An array of them is an int64 matrix of four columns.
struct Trunk {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t from_slot = kNoState;
  int64_t to_slot = kNoState;
};

constexpr int kMostTaps = 8;

struct ConvolutionStep {
  ConvolutionShape shape;
  int64_t trunk_count = 0;
  const Trunk* trunks = nullptr;
  const uint16_t* inputs = nullptr;  // BF16
  int64_t input_stride = 0;
  const float* taps = nullptr;  // [channels, taps]
  const float* bias = nullptr;  // May be null.
  float* store = nullptr;
  float* out = nullptr;  // [rows, channels]. Only the trunks' rows are written.
};

// A launch of its own, as many blocks of a recurrence read a channel, whose window moves in place.
void convolve(const ConvolutionStep& args, Stream stream);

}  // namespace samestep::cuda
