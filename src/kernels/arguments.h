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

struct Logits {
  float* data = nullptr;  // [rows, vocab]
  int64_t rows = 0;
  int64_t vocab = 0;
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

enum class Scoring : uint8_t { kSoftmax, kSigmoid };

// A token takes the experts that score highest. A tie goes to the lower id.
struct Routing {
  int64_t top_k = 1;
  bool renormalise = false;  // So that a token's weights sum to 1, before they are scaled.
  Scoring scoring = Scoring::kSoftmax;
  float scale = 1;
  // With a bias, the experts may be in equal groups. A token then chooses within the groups whose
  // two best scores have the highest sums.
  int64_t groups = 1;
  int64_t top_groups = 1;

  constexpr bool limits_groups() const { return top_groups < groups; }
};

// Added to the sum that renormalises, as sigmoids can all be zero.
constexpr float kRoutingEpsilon = 1e-20F;

// The nonlinearity between a feed-forward network's two products.
enum class Activation : uint8_t {
  kSwiGlu,         // SiLU(gate) * up
  kSquaredRelu,    // max(up, 0)^2, with no gate
  kGeGlu,          // GELU(gate) * up, in GELU's tanh form
  kClampedSwiGlu,  // gpt-oss's: g sigmoid(kClampedSlope g) * (u + 1), after both are clamped
};

// Its gates are at most this, and its other values at most this far from 0.
constexpr float kClampedLimit = 7;
constexpr float kClampedSlope = 1.702F;

constexpr int64_t first_projections(Activation activation) {
  return activation == Activation::kSquaredRelu ? 1 : 2;
}

// GELU's tanh form is x sigmoid(x (kGeluLinear + kGeluCubic x^2)).
constexpr float kGeluLinear = 1.5957691216F;  // 2 sqrt(2 / pi)
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// What a gate's logit goes through, before it multiplies a value.
enum class Gate : uint8_t { kSigmoid, kSilu, kGelu };

// A layer of routed experts, each of which maps `hidden` values through `width` and back.
struct ExpertShape {
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t width = 0;
  Routing routing;
  Activation activation = Activation::kSwiGlu;
};

// How the experts' forward products are cut into tasks. No field changes a bit of their result.
// The comments give the names that vLLM's config files use.
struct ExpertTiles {
  int64_t rows = 256;     // BLOCK_SIZE_M: the most rows of one expert in a task.
  int64_t columns = 256;  // BLOCK_SIZE_N: the most output columns in a task.
  int64_t depth = 128;    // BLOCK_SIZE_K: the inputs of those rows that are packed at once.
  int64_t group = 1;      // GROUP_SIZE_M: the row tiles visited before the next column tile.
  int64_t stages = 2;     // num_stages: the blocks of weights in flight, the one in use included.

  bool operator==(const ExpertTiles&) const = default;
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
