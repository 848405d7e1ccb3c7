#pragma once

#include "model/lora_config.h"
#include "model/parameter_table.h"
#include "ops/weight.h"

namespace samestep {

// The first values of these boxes of an adapter's `a`, flat. A value depends on the seed and on its
// own place alone, so every layout begins alike.
Tensor first_values(const LoraConfig& config, const ParameterTable& table, const Adapter& adapter,
                    const Boxes& boxes);

}  // namespace samestep
