#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "model/architecture.h"

// What the families with Llama's layout and tensor names share.
namespace samestep {

class JsonFields;

struct AttentionVariant {
  bool qkv_bias = false;
  bool out_bias = false;
  bool head_norms = false;
  std::optional<int64_t> default_head_dim = {};
};

// Adds a layer's second mixer. `prefix` is the layer's, such as "model.layers.3.".
using AddFeedForward =
    std::function<Mixer(ParameterTable& table, const std::string& prefix, int64_t layer)>;

Architecture transformer(const JsonFields& config, const AttentionVariant& variant,
                         const AddFeedForward& add_feed_forward);

int64_t read_size(const JsonFields& config, const std::string& key,
                  std::optional<int64_t> fallback = {}, int64_t limit = 1 << 24);

SwiGluMixer add_mlp(ParameterTable& table, const std::string& prefix, const JsonFields& config,
                    bool bias);

struct ExpertSizes {
  int64_t experts;
  int64_t hidden;
  int64_t width;
  Routing routing;
};

ExpertSizes read_expert_sizes(const JsonFields& config, const std::string& experts_key,
                              const std::string& width_key, bool renormalise);
// A mixer that still lacks its experts.
ExpertMixer add_router(ParameterTable& table, const std::string& name, const ExpertSizes& sizes);
// From two tensors: [experts, 2 * width, hidden] with the gate's rows first, and [experts, hidden,
// width].
void add_stacked_experts(ParameterTable& table, const std::string& gate_up, const std::string& down,
                         const ExpertSizes& sizes, ExpertMixer& mixer);

}  // namespace samestep
