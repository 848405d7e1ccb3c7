#pragma once

#include <functional>
#include <string>

#include "model/architecture.h"

namespace samestep {

class JsonFields;

// Tells a family which of its tensor layouts a checkpoint has. The export keeps that layout.
using HasTensor = std::function<bool(const std::string& name)>;

// Each reads config.json, and refuses by name any option that it would compute wrongly.
Architecture llama_architecture(const JsonFields& config, const HasTensor& has_tensor);
Architecture qwen2_architecture(const JsonFields& config, const HasTensor& has_tensor);
Architecture qwen3_architecture(const JsonFields& config, const HasTensor& has_tensor);
Architecture qwen3_moe_architecture(const JsonFields& config, const HasTensor& has_tensor);
Architecture granite_moe_architecture(const JsonFields& config, const HasTensor& has_tensor);
Architecture nemotron_h_architecture(const JsonFields& config, const HasTensor& has_tensor);

}  // namespace samestep
