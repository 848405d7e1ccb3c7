#include "core/json_fields.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

Architecture qwen3_moe_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const ExpertShape experts =
      read_experts(config, config.has("num_experts") ? "num_experts" : "num_local_experts",
                   "moe_intermediate_size", config.get_or("norm_topk_prob", false));
  const int64_t sparse_step = read_size(config, "decoder_sparse_step", 1);
  const auto dense_layers = config.get_or<std::vector<int64_t>>("mlp_only_layers", {});
  const bool bias = config.get_or("attention_bias", false);
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t layer) {
    if ((layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) > 0)
      return swiglu(config)(model, prefix, layer);
    const std::string mlp = prefix + "mlp.";
    return add_moe(model, mlp, {.stacked = find_stacked(has_tensor, mlp, experts.activation)});
  };
  const AttentionOptions attention{.shape = read_attention(config),
                                   .qkv_bias = bias,
                                   .out_bias = bias,
                                   .qk_norm = QkNorm::kOfEachHead};
  Architecture model = transformer(config, attention, add_feed_forward, experts);
  model.exported_settings = {{"num_experts", experts.experts},
                             {"num_local_experts", experts.experts}};
  return model;
}

}  // namespace

Family qwen3_moe_family() {
  return {qwen3_moe_architecture,
          concat(kTransformerSettings, kQwenWindowSettings,
                 " attention_bias num_experts|num_local_experts num_experts_per_tok "
                 "moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers "
                 "router_aux_loss_coef")};
}

}  // namespace samestep
