#pragma once

#include <optional>
#include <string>

#include "model/architecture.h"

namespace samestep {

// An RMS norm of the queries and one of the keys.
enum class QkNorm : uint8_t { kNone, kOfEachHead, kOfAllHeads };

struct AttentionOptions {
  AttentionShape shape = {};
  std::optional<size_t> rope = {};  // An index into Architecture::ropes. Unset: no positions.
  bool qkv_bias = false;
  bool out_bias = false;
  QkNorm qk_norm = QkNorm::kNone;
  bool gated = false;      // In q_proj, each head is followed by as many gates for its output.
  bool has_sinks = false;  // As in Backend::attention.
};

// Causal grouped-query attention, with its tensors' names under `prefix`.
LayerPtr add_attention(Architecture& model, const std::string& prefix,
                       const AttentionOptions& options);

}  // namespace samestep
