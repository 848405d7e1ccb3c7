#pragma once

#include "ops/backend.h"

namespace samestep::portable {

// Backend::mamba, a token at a time.
Tensor mamba(const Tensor& projected, const MambaShape& shape, const MambaWeights& weights,
             const RecurrentLayout& layout, const Tensor& state_store);

}  // namespace samestep::portable
