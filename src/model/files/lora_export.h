#pragma once

#include <filesystem>

#include "model/files/model_source.h"
#include "model/files/parameter_reader.h"

namespace samestep {

// Writes adapter_config.json and adapter_model.safetensors, as PEFT loads them over transformers 5.
// `masters` reads saved training state, and they stay in FP32. `base` is the model that they adapt.
void export_peft_adapter(const ParameterReader& masters, const ModelSource& base,
                         const std::filesystem::path& folder);

}  // namespace samestep
