#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/lora_config.h"

namespace samestep {

// A linear module, or one of a layer's two stacks of experts.
struct AdaptableModule {
  ParameterId id = 0;
  Interval rows;
  std::string path;  // With the checkpoint's root.
  int64_t experts = 0;
  bool is_default_target = true;
  std::string root = {};        // Architecture::module_root.
  bool is_interleaved = false;  // As in StoredTensor. PEFT's `b` then is too.

  // As transformers 5 names it, in the class that the config names and in the text model alone.
  std::string target() const { return root + within_root(); }
  std::string text_target() const { return "model." + within_root(); }
  std::string within_root() const;
  // One, or one for each expert.
  int64_t adapters() const { return experts > 0 ? experts : 1; }
};

struct AdapterShape {
  AdaptableModule module;
  int64_t rank = 0;
  double alpha = 0;
};

enum class AdapterUse : uint8_t {
  kTrained,
  kFrozen,
  kReference,  // Frozen, and applied only by the KL reference.
};

std::vector<AdaptableModule> adaptable_modules(const Architecture& model);

// Throws an InputError for a target that names no module.
std::vector<AdapterShape> select_adapters(const Architecture& model, const LoraConfig& config);

// Freezes the model's own parameters, and appends these adapters.
void add_adapters(Architecture& model, std::span<const AdapterShape> shapes, AdapterUse use);

// Those of a LoRA run: the `named` ones, with a frozen copy for the KL reference, or if there are
// none, those that the config selects.
void add_trained_adapters(Architecture& model, const LoraConfig& config,
                          std::span<const AdapterShape> named);

}  // namespace samestep
