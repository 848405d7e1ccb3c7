#pragma once

#include <cstdint>

// Plain arguments that every device's kernels share.
namespace samestep {

// Turns logits into the policy's distribution. Ids that tie with the last one kept are kept too.
struct SamplingFilter {
  double temperature = 1;  // 0 picks the likeliest id, and reports its logprob at temperature 1.
  double top_p = 1;
  int64_t top_k = 0;  // 0 keeps every id.

  bool greedy() const { return temperature == 0; }
  float inverse_temperature() const { return greedy() ? 1 : static_cast<float>(1 / temperature); }
};

// One token to sample. A group's first tokens are all drawn from the same row of logits.
struct Draw {
  int64_t row = 0;
  SamplingFilter filter;
  double uniform = 0;
};

struct DrawnToken {
  int64_t token = 0;
  float logprob = 0;
};

// A softmax over the experts, of which a token takes the likeliest. A tie goes to the lower id.
struct Routing {
  int64_t top_k = 1;
  bool renormalise = false;  // So that a token's weights sum to 1.
};

struct AdamWStep {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // Normalisation and clipping, applied as the gradient is read.
  int64_t count = 1;          // This is the count-th update.
};

}  // namespace samestep
