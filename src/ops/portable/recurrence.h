#pragma once

#include <functional>

#include "ops/backend.h"

// What the portable recurrent ops share.
namespace samestep::portable {

// All that a sequence's next row depends on.
struct Past {
  Tensor window;  // [taps - 1, channels]
  Tensor state;   // Flat.
};

// Runs each trunk and branch from its past, and joins the results. `like` gives the device.
Tensor run_trees(const RecurrentLayout& layout, const ConvolutionShape& shape, const Tensor& store,
                 const Tensor& like, const std::function<Tensor(Interval rows, Past& past)>& run);

// The causal convolution and its SiLU. It moves the window on. The bias may be undefined.
Tensor convolve(const Tensor& rows, const Tensor& taps, const Tensor& bias, Tensor& window);

// What the delta rule's recurrence reads. The first three are [rows, their heads, their size].
struct DeltaInputs {
  DeltaInputs(const Tensor& convolved, const Tensor& gates, const DeltaShape& shape,
              const DeltaWeights& weights);

  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor write_logits;  // This and the next are [rows, heads].
  Tensor log_decays;
};

}  // namespace samestep::portable
