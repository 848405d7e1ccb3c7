#include "core/json_fields.h"
#include "model/families/transformer.h"

// gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases.
namespace samestep {
namespace {

constexpr const char* kGptOssDefaults = R"({
  "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 131072, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001})";

ExpertShape read_clamped_experts(const JsonFields& config) {
  for (const auto& [key, only] :
       {std::pair{"swiglu_limit", kClampedLimit}, {"swiglu_alpha", kClampedSlope}}) {
    if (config.get_or(key, only) != only) config.refuse(key, "must be ", only);
  }
  ExpertShape shape =
      read_experts(config, config.has("num_experts") ? "num_experts" : "num_local_experts",
                   "intermediate_size", /*renormalise=*/true);
  shape.activation = Activation::kClampedSwiGlu;
  return shape;
}

Architecture gpt_oss_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  require_rope_section(config);
  const bool bias = config.get_or("attention_bias", true);
  const AttentionOptions attention{.shape = read_attention(config),
                                   .rope = 0,
                                   .qkv_bias = bias,
                                   .out_bias = bias,
                                   .has_sinks = true};
  const ExpertShape experts = read_clamped_experts(config);
  MoeOptions moe{.router = "router.weight",

                 .stacked = stacked_names(experts.activation),
                 .router_bias = "router.bias"};
  moe.stacked->is_transposed = moe.stacked->has_biases = true;
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t) {
    return add_moe(model, prefix + "mlp.", moe);
  };
  return build(config, {.add_mixer = windowed_attention(config, attention, 2),
                        .add_feed_forward = add_feed_forward,
                        .experts = experts,
                        .ropes = {read_rope(config, attention.shape.head_dim, {.theta = 150000})}});
}

}  // namespace

Family gpt_oss_family() {
  return {
      gpt_oss_architecture,
      concat(kTransformerSettings, " attention_bias sliding_window num_local_experts|num_experts ",
             "num_experts_per_tok swiglu_limit swiglu_alpha router_aux_loss_coef"),
      kGptOssDefaults};
}

}  // namespace samestep
