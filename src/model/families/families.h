#pragma once

#include "model/architecture.h"

namespace samestep {

class JsonFields;

// Each reads config.json, and refuses by name any option that it would compute wrongly.
Architecture llama_architecture(const JsonFields& config);
Architecture qwen2_architecture(const JsonFields& config);
Architecture qwen3_architecture(const JsonFields& config);

}  // namespace samestep
