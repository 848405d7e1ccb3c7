#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/recipe_keys.h"
#include "core/weight_format.h"

namespace samestep {

struct Architecture;

// Which of a sampler's weights are kept in 8 bits.
struct QuantisationConfig {
  std::optional<WeightFormat> format;
  std::vector<std::string> keep_bf16;  // Fragments of tensors' names.
  int64_t first_layers_in_bf16 = 0;
  int64_t last_layers_in_bf16 = 0;

  SAMESTEP_RECIPE_KEYS(keep_bf16, first_layers_in_bf16, last_layers_in_bf16)
};

// By parameter. Only the blocks' products have a format, and never a router.
std::vector<std::optional<WeightFormat>> quantised_formats(const Architecture& model,
                                                           const QuantisationConfig& config);

}  // namespace samestep
