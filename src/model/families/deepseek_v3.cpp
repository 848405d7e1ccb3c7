#include <cmath>

#include "core/json_fields.h"
#include "model/families/transformer.h"
#include "model/layers/latent_attention.h"
#include "ops/backend.h"

// DeepSeek-V3 and its kin: latent attention, a few dense layers, and then experts beside a shared
// one.
namespace samestep {
namespace {

constexpr const char* kDeepSeekSettings =
    " attention_bias q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim "
    "rope_interleave n_routed_experts|num_local_experts n_shared_experts num_experts_per_tok "
    "moe_intermediate_size n_group topk_group norm_topk_prob routed_scaling_factor scoring_func "
    "topk_method moe_layer_freq router_aux_loss_coef num_nextn_predict_layers";
constexpr const char* kDeepSeekDefaults = R"({
  "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_group": 8,
  "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "rope_interleave": true,
  "first_k_dense_replace": 3, "max_position_embeddings": 4096})";
constexpr const char* kGlmDefaults = R"({
  "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
  "v_head_dim": 256, "num_experts_per_tok": 4, "n_shared_experts": 1, "norm_topk_prob": true,
  "routed_scaling_factor": 1.8, "rope_interleave": true, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 202752})";

// The published code reads these, and transformers does not.
void refuse_other_routers(const JsonFields& config) {
  if (config.has("scoring_func")) config.choose<bool>("scoring_func", {{"sigmoid", true}});
  if (config.has("topk_method")) config.choose<bool>("topk_method", {{"noaux_tc", true}});
  if (config.get_or<int64_t>("moe_layer_freq", 1) != 1)
    config.refuse("moe_layer_freq", "must be 1");
}

LatentAttentionOptions read_latent_attention(const JsonFields& config) {
  const auto size = [&](const char* key) { return read_size(config, key, {}, kCountLimit); };
  LatentAttentionOptions options{.heads = size("num_attention_heads"),
                                 .latent = size("kv_lora_rank"),
                                 .unrotated = size("qk_nope_head_dim"),
                                 .rotated = size("qk_rope_head_dim"),
                                 .value_dim = size("v_head_dim"),
                                 .bias = config.get_or("attention_bias", false),
                                 .interleaved = config.get_or("rope_interleave", false)};
  if (config.has("q_lora_rank")) options.query_rank = read_size(config, "q_lora_rank");
  if (config.get_or("num_key_value_heads", options.heads) != options.heads)
    config.refuse("num_key_value_heads", "must equal num_attention_heads");
  if (config.get_or("head_dim", options.rotated) != options.rotated)
    config.refuse("head_dim", "must equal qk_rope_head_dim");
  if (options.rotated % 2 != 0) config.refuse("qk_rope_head_dim", "must be even");
  if ((options.unrotated + options.value_dim) % kHeadRowMultiple != 0)
    config.refuse("v_head_dim", "and qk_nope_head_dim must sum to a multiple of ",
                  kHeadRowMultiple);
  options.scale =
      static_cast<float>(read_score_gain(config) / std::sqrt(options.unrotated + options.rotated));
  return options;
}

Architecture deepseek(const JsonFields& config, const HasTensor& has_tensor,
                      const std::function<bool(int64_t layer)>& is_dense) {
  refuse_other_routers(config);
  require_full_attention(config);
  const LatentAttentionOptions attention = read_latent_attention(config);
  ExpertShape experts = read_experts(
      config, config.has("num_local_experts") ? "num_local_experts" : "n_routed_experts",
      "moe_intermediate_size", config.get_or("norm_topk_prob", false));
  read_sigmoid_routing(config, experts);
  const MlpOptions shared{experts.width * read_size(config, "n_shared_experts", {}, kCountLimit)};
  const auto add_mixer = [&](Architecture& model, const std::string& prefix, int64_t /*layer*/) {
    return add_latent_attention(model, prefix + "self_attn.", attention);
  };
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t layer) {
    if (is_dense(layer)) return swiglu(config)(model, prefix, layer);
    const std::string mlp = prefix + "mlp.";
    return add_moe(model, mlp,
                   {.stacked = find_stacked(has_tensor, mlp, experts.activation),
                    .selection_bias = "gate.e_score_correction_bias",
                    .shared = shared});
  };
  Architecture model =
      build(config, {add_mixer, add_feed_forward, experts, {read_rope(config, attention.rotated)}});
  // The layers for multi-token prediction are numbered after the model's own.
  const int64_t extra = config.get_or<int64_t>("num_nextn_predict_layers", 1);
  for (int64_t i = 0; i < std::min(extra, kCountLimit); ++i)
    model.table.passenger_prefixes.push_back(concat("model.layers.", model.layers() + i, "."));
  return model;
}

Architecture deepseek_v3_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const auto dense_layers = config.get<int64_t>("first_k_dense_replace");
  return deepseek(config, has_tensor, [=](int64_t layer) { return layer < dense_layers; });
}

Architecture glm4_moe_lite_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const auto types = config.get_or<std::vector<std::string>>("mlp_layer_types", {});
  // The published code reads it, and transformers does not.
  if (types.empty() && config.get_or<int64_t>("first_k_dense_replace", 1) != 1)
    config.refuse("first_k_dense_replace", "other than 1 needs mlp_layer_types");
  return deepseek(config, has_tensor, [&](int64_t layer) {
    if (!config.has("mlp_layer_types")) return layer == 0;
    if (layer >= std::ssize(types) || (types[layer] != "dense" && types[layer] != "sparse"))
      config.refuse("mlp_layer_types", R"(needs "dense" or "sparse" for each layer)");
    return types[layer] == "dense";
  });
}

}  // namespace

Family deepseek_v3_family() {
  return {deepseek_v3_architecture,
          concat(kTransformerSettings, kDeepSeekSettings, " first_k_dense_replace"),
          kDeepSeekDefaults};
}

Family glm4_moe_lite_family() {
  return {glm4_moe_lite_architecture,
          concat(kTransformerSettings, kDeepSeekSettings, " mlp_layer_types"), kGlmDefaults};
}

}  // namespace samestep
