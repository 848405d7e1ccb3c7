#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/recipe_keys.h"

namespace samestep {

// How an adapter's `a` begins. Its `b` begins at zero, so the policy begins as the base model.
enum class LoraInit : uint8_t {
  kXavier,   // Normal, with variance 2 / (inputs + rank).
  kKaiming,  // Uniform within 1 / sqrt(inputs), as PEFT's default.
  kNormal,   // With deviation 0.2, as Megatron's.
};

struct LoraConfig {
  int64_t dim = 8;
  double alpha = 32;
  std::vector<std::string> target_modules;  // Empty: every one that PEFT can load.
  std::vector<std::string> exclude_modules;
  LoraInit init = LoraInit::kXavier;
  int64_t seed = 0;
  // Which of the first four the recipe sets. An adapter that the run goes on from decides the rest.
  std::vector<std::string> given;

  SAMESTEP_RECIPE_KEYS(dim, alpha, target_modules, exclude_modules, given)
};

}  // namespace samestep
