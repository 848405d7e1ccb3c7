#include "model/families/families.h"

#include <map>

#include "core/json_fields.h"

namespace samestep {
namespace {

using nlohmann::json;

// Each with the value, besides null, at which it changes nothing.
const std::map<std::string, json>& foreign_settings() {
  static const std::map<std::string, json> kSettings{{"alibi", false},
                                                     {"attention_multiplier", nullptr},
                                                     {"attn_logit_softcapping", nullptr},
                                                     {"clip_qkv", nullptr},
                                                     {"dim_model_base", nullptr},
                                                     {"embedding_multiplier", 1},
                                                     {"final_logit_softcapping", nullptr},
                                                     {"hidden_activation", "silu"},
                                                     {"is_causal", true},
                                                     {"llama_4_scaling", nullptr},
                                                     {"logit_scale", 1},
                                                     {"logits_scaling", 1},
                                                     {"per_layer_config", json::object()},
                                                     {"query_pre_attn_scalar", nullptr},
                                                     {"residual_multiplier", 1},
                                                     {"rope_local_base_freq", nullptr},
                                                     {"rotary_pct", 1},
                                                     {"scale_depth", nullptr},
                                                     {"scale_emb", 1},
                                                     {"use_bidirectional_attention", false},
                                                     {"use_parallel_residual", false},
                                                     {"use_qk_norm", false}};
  return kSettings;
}

// SmolLM3 lists a 0 for each layer without RoPE, or else gives their interval.
const char* setting_that_skips_rope(const JsonFields& config) {
  if (!config.has("no_rope_layers"))
    return config.has("no_rope_layer_interval") ? "no_rope_layer_interval" : nullptr;
  const auto uses_rope = config.get<std::vector<int64_t>>("no_rope_layers");
  return std::ranges::count(uses_rope, 0) > 0 ? "no_rope_layers" : nullptr;
}

}  // namespace

// Each is defined in the file of its name, or of its nearest kin.
Family llama_family(), qwen2_family(), qwen3_family(), qwen3_moe_family(), granite_moe_family(),
    nemotron_h_family(), qwen3_5_family(), qwen3_5_moe_family(), smollm3_family(), mistral_family(),
    olmo3_family(), gemma3_family(), gemma4_family(), gpt_oss_family(), deepseek_v3_family(),
    glm4_moe_lite_family();

Family family_of(const JsonFields& config) {
  return config.choose<Family (*)()>("model_type", {{"llama", llama_family},
                                                    {"qwen2", qwen2_family},
                                                    {"qwen3", qwen3_family},
                                                    {"qwen3_moe", qwen3_moe_family},
                                                    {"qwen3_5", qwen3_5_family},
                                                    {"qwen3_5_text", qwen3_5_family},
                                                    {"qwen3_5_moe", qwen3_5_moe_family},
                                                    {"qwen3_5_moe_text", qwen3_5_moe_family},
                                                    {"smollm3", smollm3_family},
                                                    {"mistral", mistral_family},
                                                    {"ministral", mistral_family},
                                                    {"mistral3", mistral_family},
                                                    {"olmo3", olmo3_family},
                                                    {"gemma3", gemma3_family},
                                                    {"gemma3_text", gemma3_family},
                                                    {"gemma4", gemma4_family},
                                                    {"gemma4_text", gemma4_family},
                                                    {"gpt_oss", gpt_oss_family},
                                                    {"deepseek_v3", deepseek_v3_family},
                                                    {"glm4_moe_lite", glm4_moe_lite_family},
                                                    {"granitemoe", granite_moe_family},
                                                    {"nemotron_h", nemotron_h_family}})();
}

void refuse_foreign_settings(const JsonFields& config, const std::string& settings,
                             int64_t max_positions) {
  const auto refuse_unless_own = [&](const std::string& key) {
    if (concat(' ', settings, ' ').find(concat(' ', key, ' ')) != std::string::npos) return;
    config.refuse(key, "is not supported for model_type ", config.get<std::string>("model_type"),
                  ". If the model does not use it, set it to null");
  };
  for (const auto& [key, neutral] : foreign_settings()) {
    if (config.has(key) && config.raw(key) != neutral) refuse_unless_own(key);
  }
  if (const char* key = setting_that_skips_rope(config)) refuse_unless_own(key);
  for (const char* key : {"sliding_window", "attention_chunk_size"}) {
    if (config.get_or(key, max_positions) < max_positions) refuse_unless_own(key);
  }
}

}  // namespace samestep
