#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"

namespace samestep {

struct MlpOptions {
  int64_t width = 0;
  Activation activation = Activation::kSwiGlu;
  bool bias = false;
  // The full name of a module whose one logit gates a token's whole output. There is then no bias.
  std::optional<std::string> gate = {};
};

// A feed-forward network, with its tensors' names under `prefix`.
LayerPtr add_mlp(Architecture& model, const std::string& prefix, const MlpOptions& options);

// The modules before the activation, in the order of their fused rows. An expert has the same.
inline std::vector<StoredTensor> up_modules(Activation activation, int64_t width) {
  if (first_projections(activation) == 1) return {{"up_proj", width}};
  return {{"gate_proj", width}, {"up_proj", width}};
}

}  // namespace samestep
