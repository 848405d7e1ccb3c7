#include "core/json_fields.h"
#include "model/families/transformer.h"
#include "model/layers/gated_delta_net.h"

// Qwen3.5: most layers have Gated DeltaNet in place of attention, and the rest gate their
// attention.
namespace samestep {
namespace {

constexpr const char* kQwen35Settings =
    " attention_bias full_attention_interval linear_conv_kernel_dim linear_key_head_dim "
    "linear_value_head_dim linear_num_key_heads linear_num_value_heads";
constexpr const char* kQwen35Defaults = R"({"max_position_embeddings": 32768})";

// vLLM reads these, and transformers does not.
void refuse_variants(const JsonFields& config) {
  for (const char* key : {"attn_output_gate", "norm_topk_prob"}) {
    if (!config.get_or(key, true)) config.refuse(key, "must be true");
  }
  if (config.has("output_gate_type"))
    config.choose<bool>("output_gate_type", {{"silu", true}, {"swish", true}});
}

DeltaShape read_delta_net(const JsonFields& config) {
  const DeltaShape shape{read_size(config, "linear_num_key_heads", 16, kCountLimit),
                         read_size(config, "linear_num_value_heads", 32, kCountLimit),
                         read_size(config, "linear_key_head_dim", 128, kCountLimit),
                         read_size(config, "linear_value_head_dim", 128, kCountLimit),
                         read_size(config, "linear_conv_kernel_dim", 4, 64)};
  if (shape.heads % shape.key_heads != 0)
    config.refuse("linear_num_key_heads", "must divide linear_num_value_heads");
  return shape;
}

Architecture qwen3_5(const JsonFields& config, const HasTensor& has_tensor, DecoderStack stack) {
  refuse_variants(config);
  const bool bias = config.get_or("attention_bias", false);
  const AttentionOptions attention{.shape = read_attention(config, /*default_head_dim=*/256),
                                   .rope = 0,
                                   .qkv_bias = bias,
                                   .out_bias = bias,
                                   .qk_norm = QkNorm::kOfEachHead,
                                   .gated = true};
  const std::vector<std::string> types =
      read_layer_types(config, "linear_attention", read_size(config, "full_attention_interval", 4));
  stack.root = has_tensor("model.embed_tokens.weight") ? "model." : "model.language_model.";
  stack.norm_offset = 1;
  stack.ropes = {read_rope(config, attention.shape.head_dim, {.rotated_share = 0.25})};
  stack.add_mixer = [&](Architecture& model, const std::string& prefix, int64_t layer) {
    if (types[layer] == kFullAttention)
      return add_attention(model, prefix + "self_attn.", attention);
    return add_gated_delta_net(model, prefix + "linear_attn.", read_delta_net(config));
  };
  Architecture model = build(config, stack);
  model.table.passenger_prefixes = {"mtp.", "model.visual."};
  return model;
}

Architecture dense_qwen3_5(const JsonFields& config, const HasTensor& has_tensor) {
  return qwen3_5(config, has_tensor, {.add_feed_forward = swiglu(config)});
}

Architecture sparse_qwen3_5(const JsonFields& config, const HasTensor& has_tensor) {
  const ExpertShape experts =
      read_experts(config, "num_experts", "moe_intermediate_size", /*renormalise=*/true);
  const int64_t shared_width = read_size(config, "shared_expert_intermediate_size");
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t) {
    const std::string mlp = prefix + "mlp.";
    return add_moe(model, mlp,
                   {.stacked = find_stacked(has_tensor, mlp, experts.activation),
                    .shared = MlpOptions{.width = shared_width, .gate = mlp + "shared_expert_gate"},
                    .shared_name = "shared_expert."});
  };
  return qwen3_5(config, has_tensor, {.add_feed_forward = add_feed_forward, .experts = experts});
}

}  // namespace

Family qwen3_5_family() {
  return {dense_qwen3_5, concat(kTransformerSettings, kQwen35Settings), kQwen35Defaults};
}

Family qwen3_5_moe_family() {
  return {sparse_qwen3_5,
          concat(kTransformerSettings, kQwen35Settings,
                 " num_experts num_experts_per_tok moe_intermediate_size "
                 "shared_expert_intermediate_size router_aux_loss_coef"),
          kQwen35Defaults};
}

}  // namespace samestep
