#pragma once

#include <string>

#include "ops/cuda/platform.h"
#include "ops/self_check.h"

namespace samestep::cuda {

// Returns a line for each shape of tile in which the TMA product lacks the general product's bits.
// Small batches would reach only a few. It runs only if the sizes ask for every tile.
std::string compare_tma_shapes(const Platform& platform, const CheckSizes& sizes);

}  // namespace samestep::cuda
