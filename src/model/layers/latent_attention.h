#pragma once

#include <optional>
#include <string>

#include "model/architecture.h"

namespace samestep {

struct LatentAttentionOptions {
  int64_t heads = 0;
  std::optional<int64_t> query_rank = {};  // Unset: the queries come straight from the input.
  int64_t latent = 0;                      // The width that keys and values are compressed to.
  int64_t unrotated = 0;                   // This and the next make up a query or a key.
  int64_t rotated = 0;
  int64_t value_dim = 0;  // With `unrotated`, a multiple of kHeadRowMultiple.
  float scale = 1;
  bool bias = false;
  bool interleaved = true;  // RoPE pairs neighbours, and not the two halves.
};

// DeepSeek's multi-head latent attention, on the model's first RoPE.
LayerPtr add_latent_attention(Architecture& model, const std::string& prefix,
                              const LatentAttentionOptions& options);

}  // namespace samestep
