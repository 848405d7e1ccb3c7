#pragma once

#include <filesystem>

#include "model/lora_config.h"
#include "model/parameter_reader.h"

// What users take from a LoRA run. Both are made from files alone: `masters` reads the adapters in
// saved training state, and `base` the pretrained model.
namespace samestep {

// adapter_config.json and adapter_model.safetensors, as PEFT loads them over transformers 5.
void export_peft_adapter(const ParameterReader& masters, const LoraConfig& config,
                         Precision precision, const std::filesystem::path& folder);

// This rank's share of the weight files of the model with its adapters added in.
void export_merged(const ParameterReader& base, const ParameterReader& masters, Precision precision,
                   int64_t ranks, int64_t rank, const std::filesystem::path& folder);

}  // namespace samestep
