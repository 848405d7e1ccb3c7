#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "model/families/families.h"
#include "model/layers/attention.h"
#include "model/layers/moe.h"

// The settings and tensors that families have in common.
namespace samestep {

constexpr int64_t kCountLimit = 4096;  // Of layers, heads, a head's dimensions or experts.

int64_t read_size(const JsonFields& config, const std::string& key,
                  std::optional<int64_t> fallback = {}, int64_t limit = 1 << 24);
float read_positive(const JsonFields& config, const std::string& key, float fallback);
void refuse_dropout(const JsonFields& config, const std::string& key);

AttentionShape read_attention(const JsonFields& config,
                              std::optional<int64_t> default_head_dim = {});
// SwiGLU experts behind a softmax.
ExpertShape read_experts(const JsonFields& config, const std::string& experts_key,
                         const std::string& width_key, bool renormalise);
// DeepSeek's routing: sigmoids, a bias for the choice, and perhaps only the best groups of experts.
void read_sigmoid_routing(const JsonFields& config, ExpertShape& shape);
// transformers 5's stacked tensors, if the checkpoint has those under the layer's prefix.
std::optional<StackedExperts> find_stacked(const HasTensor& has_tensor, const std::string& prefix,
                                           Activation activation);

// These enter the model's first parameter and its last ones into the table.
void add_embedding(Architecture& model, const JsonFields& config, const std::string& name);
void add_head(Architecture& model, const JsonFields& config, const std::string& norm_name,
              const std::string& head_name = "lm_head.weight");

}  // namespace samestep
