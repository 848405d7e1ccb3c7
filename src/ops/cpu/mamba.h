#pragma once

#include "kernels/cpu/kernels.h"
#include "ops/backend.h"

namespace samestep::cpu {

// Backend::mamba. The kernels must outlive the backward pass.
Tensor mamba(const Kernels& kernels, const Tensor& projected, const MambaShape& shape,
             const MambaWeights& weights, const RecurrentLayout& layout, const Tensor& state_store);

}  // namespace samestep::cpu
