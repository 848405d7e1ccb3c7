#pragma once

#include "model/architecture.h"
#include "model/lora_config.h"

namespace samestep {

// Freezes every parameter, and appends an adapter for each module that the config selects. Throws
// an InputError for a target that names no module.
void add_adapters(Architecture& model, const LoraConfig& config);

}  // namespace samestep
