#pragma once

#include "ops/weight.h"

namespace samestep {

class Backend;

// The optimizer's flat arrays for one parameter.
//
// A rank that has both a BF16 product's weight and its FP32 master need not keep 32 bits beside the
// 16. The master is then split: `master` holds, as int16, how far its bits lie from the weight's.
// Ties round to even, so that distance can also be +2^15. It is stored as -2^15, and told apart by
// the sign of the mean square, which has no other use. The master thus keeps every bit.
struct AdamWState {
  // All zeros. A weight, if given, is the one that the master is split with.
  static AdamWState on(at::Device device, int64_t values, Weight* weight = nullptr);

  bool is_split() const { return weight != nullptr; }
  // These two are in FP32, and are copies if the master is split.
  Tensor whole_master(const Backend& ops) const;
  Tensor unsigned_mean_square() const;
  // Splits FP32 values of the weight's shape, after any change to `mean_square`.
  void split(const Backend& ops, const Tensor& values) const;

  Tensor master;
  Tensor mean;
  Tensor mean_square;
  Weight* weight = nullptr;
};

}  // namespace samestep
