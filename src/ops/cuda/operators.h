#pragma once

#include <cstdint>

#include "kernels/attention_layout.h"
#include "ops/weight.h"

// The LibTorch operators that only CUDA has, and their limits. See src/ops/cuda/README.md.
namespace samestep::cuda {

// Packed sequences of BF16 [rows, heads, head_dim]. A sequence's last query sees all of its keys,
// the one before all but the last, and so on.
struct FlashInputs {
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor query_starts;  // int32 [sequences + 1]
  Tensor key_starts;
  int64_t most_queries;  // The longest sequence's lengths, but at least kLeastFlashBound.
  int64_t most_keys;
  float scale;
};

// If max_q is 1, flash attention takes another code path, which reshapes its statistics.
constexpr int64_t kLeastFlashBound = 2;

struct FlashOutputs {
  Tensor out;
  Tensor log_sums;
  Tensor random_state;  // Backward wants these two back, though without dropout it reads neither.
  Tensor unused;
};

struct FlashGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

struct Operators {
  // a b in FP32, from BF16 matrices.
  Tensor (*product)(const Tensor& a, const Tensor& b);
  void (*add_product)(const Tensor& a, const Tensor& b, Tensor total);
  // All in BF16, with groups that stop at the int32 `ends`. [rows, k] x [groups, k, n] leaves the
  // rows after the last group unwritten. [m, rows] x [rows, n] gives [groups, m, n], and there no
  // group may be empty, `a` must be column-major and `b` row-major.
  Tensor (*grouped_product)(const Tensor& a, const Tensor& b, const Tensor& ends);
  FlashOutputs (*flash)(const FlashInputs& inputs);
  FlashGradients (*flash_backward)(const FlashInputs& inputs, const FlashOutputs& outputs,
                                   const Tensor& gradient);
};

Operators libtorch_operators();

constexpr int64_t kLeastCapability = 80;

bool grouped_product_takes(int64_t groups, int64_t rows, int64_t inputs, int64_t outputs);
bool flash_takes(const AttentionShape& shape, const AttentionLayout& layout, int64_t capability);

}  // namespace samestep::cuda
