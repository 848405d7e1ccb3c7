#pragma once

#include "ops/weight.h"

// How the portable ops read and round weights, which they keep in row-major layout.
namespace samestep::portable {

// With torch's own float8 types. Scales cover `block_rows` rows: 1 for activations.
Quantised quantise(const Tensor& values, WeightFormat format, int64_t block_rows);
// A stack of weights, a few matrices at a time: temporaries take several times their size.
Quantised quantise_stack(const Tensor& stack, WeightFormat format,
                         int64_t values_at_once = 1 << 26);

// The weight in FP32, as a tensor whose gradient flows into the weight's own.
Tensor read(const Weight& weight);
Tensor widened(const Weight& weight);

// Rounds activations as a product with a weight of this format does. The gradient is the identity.
Tensor round(const Tensor& x, WeightFormat format);

}  // namespace samestep::portable
