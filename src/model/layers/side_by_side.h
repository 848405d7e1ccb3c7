#pragma once

#include <vector>

#include "model/architecture.h"

namespace samestep {

// The sum of several branches of one input, each between its block's norms. None may have a cache.
LayerPtr side_by_side(const Architecture& model, std::vector<Block> branches);

}  // namespace samestep
