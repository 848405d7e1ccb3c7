#pragma once

#include <cmath>

namespace samestep {

// Whether a logprob marks a token that top-k or top-p removed. Off-policy, the trainer may remove a
// token that the sampler drew. NaN is not such a mark: it has to reach the loss and be noticed.
inline bool outside_filter(float logprob) { return std::isinf(logprob) && logprob < 0; }

}  // namespace samestep
