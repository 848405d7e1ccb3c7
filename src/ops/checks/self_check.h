#pragma once

#include <cstdint>
#include <string>

#include "kernels/attention_layout.h"
#include "kernels/recurrent_layout.h"

namespace samestep {

class Backend;

// The problem sizes of a self-check. The defaults are not multiples of any tile size, and span
// several segments of a product.
struct CheckSizes {
  int64_t seed = 0;
  int64_t prompt_rows = 37;
  int64_t continuation_rows = 14;  // There are two continuations.
  int64_t inputs = 150;
  int64_t outputs = 139;
  AttentionShape attention{4, 2, 20, 0.25F};
  int64_t experts = 5;
  int64_t expert_width = 37;
  int64_t top_k = 3;
  MambaShape mamba{4, 5, 2, 19, 4};
  bool every_tile = false;   // Frozen experts also run on each of the backend's tile candidates.
  int64_t context_rows = 9;  // Of the prompt over which decode is compared with training.
  DeltaShape delta{2, 4, 7, 5, 4};
};

// The ops that can be checked. A CPU checks those up to kGeluGateAndCap.
enum class CheckedOp : uint8_t {
  kEmbed,
  kLinear,
  kRmsNorm,
  kHeadNormAndRope,
  kActivate,
  kAttention,
  kRoute,
  kExperts,
  kSumRows,
  kMamba,
  kDeltaRule,
  kGate,
  kEightBitLinear,
  kHead,
  kOptimizer,
  kProjection,
  kCachedAttention,
  kGeGlu,
  kSinks,
  kLinearByHead,
  kGroupedRoute,
  kClampedExperts,
  kGeluGateAndCap,
  kFp32Linear,
  kFusedHead,
  kFrozenExperts,
  kEightBitExperts,
  kCachedMamba,
  kReleasedStore,
  kDecodeStep,  // It has no portable form, and is compared only with training.
};

// Runs every op, forward and backward, on `backend` and in its portable form on the CPU. Returns a
// line for each result that differs by more than rounding, or nothing.
std::string compare_with_portable(const Backend& backend, const CheckSizes& sizes = {});
// The same for one op. The tolerance is a fraction of each result's largest magnitude. A result
// in BF16 may differ by its own rounding besides.
std::string compare_with_portable(const Backend& backend, CheckedOp op, const CheckSizes& sizes,
                                  double tolerance);

}  // namespace samestep
