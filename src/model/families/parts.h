#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/families/families.h"

// What families build their models from. An add_ function enters tensors into the parameter table.
namespace samestep {

constexpr int64_t kCountLimit = 4096;  // Of layers, heads, a head's dimensions or experts.

int64_t read_size(const JsonFields& config, const std::string& key,
                  std::optional<int64_t> fallback = {}, int64_t limit = 1 << 24);
float read_positive(const JsonFields& config, const std::string& key, float fallback);
void refuse_dropout(const JsonFields& config, const std::string& key);

// `modules` are named without ".weight" or ".bias".
Projection add_projection(ParameterTable& table, const std::string& prefix,
                          const std::vector<StoredTensor>& modules, int64_t inputs, bool bias);
void add_head(Architecture& model, const JsonFields& config, int64_t hidden);

struct AttentionVariant {
  bool qkv_bias = false;
  bool out_bias = false;
  bool head_norms = false;
  std::optional<int64_t> default_head_dim = {};
};

AttentionShape read_attention(const JsonFields& config, int64_t hidden,
                              const AttentionVariant& variant);
AttentionMixer add_attention(Architecture& model, const std::string& prefix, int64_t hidden,
                             const AttentionVariant& variant);

struct MlpShape {
  int64_t hidden;
  int64_t width;
  Activation activation;
  bool bias;
};

MlpMixer add_mlp(ParameterTable& table, const std::string& prefix, const MlpShape& shape);

// SwiGLU experts behind a softmax.
ExpertShape read_experts(const JsonFields& config, const std::string& experts_key,
                         const std::string& width_key, bool renormalise);
// A mixer that still lacks its experts. These three take their sizes from model.experts.
ExpertMixer add_router(Architecture& model, const std::string& name, int64_t inputs);
// From two tensors: [experts, width, hidden], with twice the rows if there is a gate, whose rows
// come first, and [experts, hidden, width].
void add_stacked_experts(Architecture& model, const std::string& up, const std::string& down,
                         ExpertMixer& mixer);
// Under `prefix`: a tensor for each expert, as published, or transformers 5's stacked ones.
void add_experts(Architecture& model, const std::string& prefix, const HasTensor& has_tensor,
                 ExpertMixer& mixer);

}  // namespace samestep
