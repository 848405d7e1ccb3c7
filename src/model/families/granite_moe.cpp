#include "core/json_fields.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

// The published names, unless transformers 5 has saved the tensors under its own.
MoeOptions granite_names(const std::string& prefix, const HasTensor& has_tensor) {
  if (has_tensor(prefix + "router.weight"))
    return {"router.weight", stacked_names(Activation::kSwiGlu)};
  return {"router.layer.weight", StackedExperts{"input_linear.weight", "output_linear.weight"}};
}

Architecture granite_moe_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  // Its softmax covers the chosen logits alone, which is the same as renormalising.
  const ExpertShape experts = read_experts(config, "num_local_experts", "intermediate_size", true);
  const bool bias = config.get_or("attention_bias", false);
  const auto add_feed_forward = [&](Architecture& into, const std::string& prefix, int64_t) {
    const std::string moe = prefix + "block_sparse_moe.";
    return add_moe(into, moe, granite_names(moe, has_tensor));
  };
  AttentionOptions attention{.shape = read_attention(config), .qkv_bias = bias, .out_bias = bias};
  attention.shape.scale = read_positive(config, "attention_multiplier", 1);
  Architecture model = transformer(config, attention, add_feed_forward, experts);
  model.embedding_scale = read_positive(config, "embedding_multiplier", 1);
  model.branch_scale = read_positive(config, "residual_multiplier", 1);
  model.logit_scale = 1 / read_positive(config, "logits_scaling", 1);
  return model;
}

}  // namespace

Family granite_moe_family() {
  return {granite_moe_architecture,
          concat(kTransformerSettings,
                 " attention_bias num_local_experts num_experts_per_tok router_aux_loss_coef "
                 "attention_multiplier embedding_multiplier residual_multiplier logits_scaling")};
}

}  // namespace samestep
