#pragma once

#include <string>

#include "model/architecture.h"

namespace samestep {

// Linear attention by the gated delta rule, with its tensors' names under `prefix`.
LayerPtr add_gated_delta_net(Architecture& model, const std::string& prefix,
                             const DeltaShape& shape);

}  // namespace samestep
