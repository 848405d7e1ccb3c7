#pragma once

#include <optional>
#include <string>

#include "model/architecture.h"

namespace samestep {

// Two of Architecture::carried.
struct CarriedKeys {
  size_t keys;
  size_t values;
};

struct NormedAttentionOptions {
  AttentionShape shape = {};
  size_t rope = 0;
  bool bias = false;
  bool has_v_proj = true;  // Without it, values come from k_proj.
  std::optional<CarriedKeys> gives = {};
  // With this it has no keys and values of its own. Its block must then name a cache_owner.
  std::optional<CarriedKeys> takes = {};
};

// Gemma 4's attention. It normalises values too, and later layers may share its keys and values.
LayerPtr add_normed_attention(Architecture& model, const std::string& prefix,
                              const NormedAttentionOptions& options);

}  // namespace samestep
