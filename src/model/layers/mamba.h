#pragma once

#include <string>

#include "model/architecture.h"

namespace samestep {

struct MambaOptions {
  MambaShape shape;
  bool bias = false;  // Of both projections.
  bool conv_bias = true;
};

// Mamba-2, with its tensors' names under `prefix`.
LayerPtr add_mamba(Architecture& model, const std::string& prefix, const MambaOptions& options);

}  // namespace samestep
