#pragma once

#include "ops/cuda/platform.h"

// Kernels that are as accurate as the real ones, and break the parity contract.
namespace samestep::cuda {

// With few rows, an FP32 result is the sum of two products over halves of the inner dimension.
template <auto kMultiply>
void multiply_in_halves(const Product& whole, auto... rest) {
  if (whole.rows > 8 || !whole.is_fp32 || whole.activation || whole.depth % 32 != 0)
    return kMultiply(whole, rest...);
  Product half = whole;
  half.depth /= 2;
  kMultiply(half, rest...);
  for (Factor* factor : {&half.inputs, &half.weights})
    factor->values = static_cast<const uint16_t*>(factor->values) + half.depth;
  half.residual = static_cast<const float*>(whole.results);
  half.bias = nullptr;
  half.adapter = AdapterTerm();
  kMultiply(half, rest...);
}

inline void split_small_products(Platform& platform) {
  platform.kernels.multiply = [](const Product& product, const ExpertTiles& tiles, auto... rest) {
    multiply_in_halves<multiply>(product, tiles, rest...);
  };
  platform.kernels.multiply_with_tma = multiply_in_halves<multiply_with_tma>;
}

// In decode, the second span starts a block early.
inline void move_a_span(Platform& platform) {
  platform.kernels.attend = [](const Attention& args, Stream stream) {
    std::vector<QueryTask> tasks(args.split.first, args.split.first + args.split.size);
    for (QueryTask& task : tasks) {
      if (task.rows == 0 || args.rows.first[task.first_row].keys <= kSpanKeys) continue;
      if (task.end_key == kSpanKeys) task.end_key -= kBlockKeys;
      if (task.first_key != kSpanKeys) continue;
      task.first_key -= kBlockKeys;
      while (task.first_run > 0 && args.runs[task.first_run - 1].end > task.first_key &&
             args.runs[task.first_run - 1].end <= kSpanKeys) {
        --task.first_run;
      }
    }
    Attention moved = args;
    moved.split.first = tasks.data();
    attend(moved, stream);
  };
}

}  // namespace samestep::cuda
