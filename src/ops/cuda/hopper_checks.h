#pragma once

#include <string>

#include "ops/checks/self_check.h"
#include "ops/cuda/platform.h"

// Whether sm_90's kernels give the bits of those that they stand in for. Each returns a line for
// every difference. They compare in FP32, where no rounding hides a last bit.
namespace samestep::cuda {

// Small batches would reach only a few shapes of tile. It runs if the sizes ask for every tile.
std::string compare_tma_shapes(const Platform& platform, const CheckSizes& sizes);

// Attention trains on warpgroup MMAs and decodes on mma.sync, so the two must add alike.
std::string compare_kinds_of_mma(const Platform& platform, const CheckSizes& sizes);

}  // namespace samestep::cuda
