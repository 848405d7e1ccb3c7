#pragma once

#include <optional>
#include <string>

#include "model/layers/mlp.h"

namespace samestep {

// A checkpoint may store all of a layer's experts in two tensors: [experts, width, hidden], with
// twice the rows if there is a gate, whose rows come first, and [experts, hidden, width].
struct StackedExperts {
  std::string up;
  std::string down;
  bool is_transposed = false;  // As gpt-oss has them. Its gates also alternate with the others.
  bool has_biases = false;     // Named as the stacks, with "_bias".
};

// Gemma 4's router and experts each normalise the input, and each expert's share has a scale.
struct RouterScales {
  std::string of_input;
  std::string of_experts;
  std::string experts_norm;
};

// Names are relative to the layer's prefix.
struct MoeOptions {
  std::string router = "gate.weight";
  std::optional<StackedExperts> stacked = {};  // Unset: a tensor each, as in experts.0.up_proj.
  // A bias that steers only the choice of experts. It and the router then stay in FP32, as BF16's
  // steps are too coarse for the differences that decide a choice.
  std::optional<std::string> selection_bias = {};
  std::optional<MlpOptions> shared = {};  // An expert that serves every token.
  std::string shared_name = "shared_experts.";
  // Routed experts may work in a narrower space than the model's, between two projections.
  bool latent = false;
  bool latent_bias = false;
  std::optional<std::string> router_bias = {};
  std::optional<RouterScales> scales = {};
};

// As transformers 5 names them.
StackedExperts stacked_names(Activation activation);

// A router and its experts, of the shape in Architecture::experts.
LayerPtr add_moe(Architecture& model, const std::string& prefix, const MoeOptions& options);

}  // namespace samestep
