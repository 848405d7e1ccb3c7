#include "core/json_fields.h"
#include "model/families/families.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

float read_multiplier(const JsonFields& config, const std::string& key) {
  const float value = config.get_or(key, 1.0F);
  if (!(value > 0)) config.refuse(key, "must be positive");
  return value;
}

// transformers 5 can also save these tensors under names of its own.
ExpertMixer add_experts(ParameterTable& table, const std::string& prefix, const ExpertSizes& sizes,
                        const HasTensor& has_tensor) {
  const bool renamed = has_tensor(prefix + "router.weight");
  const auto name = [&](const char* published, const char* own) {
    return prefix + (renamed ? own : published);
  };
  ExpertMixer mixer = add_router(table, name("router.layer.weight", "router.weight"), sizes);
  add_stacked_experts(table, name("input_linear.weight", "experts.gate_up_proj"),
                      name("output_linear.weight", "experts.down_proj"), sizes, mixer);
  return mixer;
}

}  // namespace

Architecture granite_moe_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  // Its softmax covers the chosen logits alone, which is the same as renormalising.
  const ExpertSizes sizes =
      read_expert_sizes(config, "num_local_experts", "intermediate_size", true);
  const bool bias = config.get_or("attention_bias", false);
  Architecture model =
      transformer(config, {.qkv_bias = bias, .out_bias = bias},
                  [&](ParameterTable& table, const std::string& prefix, int64_t /*layer*/) {
                    return add_experts(table, prefix + "block_sparse_moe.", sizes, has_tensor);
                  });
  model.attention.scale = read_multiplier(config, "attention_multiplier");
  model.embedding_scale = read_multiplier(config, "embedding_multiplier");
  model.branch_scale = read_multiplier(config, "residual_multiplier");
  model.logit_scale = 1 / read_multiplier(config, "logits_scaling");
  return model;
}

}  // namespace samestep
