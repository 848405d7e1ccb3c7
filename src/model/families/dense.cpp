#include <cmath>

#include "core/json_fields.h"
#include "model/families/families.h"
#include "model/rope.h"

// Llama, Qwen2 and Qwen3, which differ only in their biases and per-head norms.
namespace samestep {
namespace {

struct Variant {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  std::optional<int64_t> default_head_dim = {};
};

int64_t size(const JsonFields& config, const std::string& key, std::optional<int64_t> fallback = {},
             int64_t limit = 1 << 24) {
  const int64_t value = fallback ? config.get_or(key, *fallback) : config.get<int64_t>(key);
  if (value < 1 || value > limit) config.refuse(key, "must be from 1 to ", limit, ", not ", value);
  return value;
}

void refuse_unsupported_options(const JsonFields& config) {
  if (config.has("hidden_act"))
    config.choose<bool>("hidden_act", {{"silu", true}, {"swish", true}});
  for (const char* option : {"use_sliding_window", "rope_interleaved"}) {
    if (config.get_or(option, false)) config.refuse(option, "is not supported");
  }
  for (const std::string& type : config.get_or<std::vector<std::string>>("layer_types", {})) {
    if (type != "full_attention") config.refuse("layer_types", "has \"", type, "\": not supported");
  }
  if (config.get_or("attention_dropout", 0.0) != 0) {
    config.refuse("attention_dropout", "would make sampler and trainer disagree. Set it to 0 in ",
                  "policy.hf_config_overrides");
  }
}

AttentionShape read_attention(const JsonFields& config, int64_t hidden, const Variant& variant) {
  constexpr int64_t kLimit = 4096;
  const int64_t heads = size(config, "num_attention_heads", {}, kLimit);
  const int64_t kv_heads = size(config, "num_key_value_heads", heads, kLimit);
  const int64_t head_dim =
      size(config, "head_dim", variant.default_head_dim.value_or(hidden / heads), kLimit);
  if (heads % kv_heads != 0)
    config.refuse("num_key_value_heads", "must divide num_attention_heads");
  if (head_dim % 2 != 0) config.refuse("head_dim", "must be even");
  return {heads, kv_heads, head_dim,
          static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim)))};
}

// `modules` are named without ".weight" or ".bias".
Projection add_projection(ParameterTable& table, const std::string& prefix,
                          const std::vector<StoredTensor>& modules, int64_t inputs, bool bias) {
  const auto named = [&](const char* suffix) {
    std::vector<StoredTensor> parts = modules;
    for (StoredTensor& part : parts) part.name = prefix + part.name + suffix;
    return parts;
  };
  Projection projection{table.add(named(".weight"), inputs), std::nullopt};
  if (bias) projection.bias = table.add(named(".bias"));
  return projection;
}

AttentionMixer add_attention(Architecture& model, const std::string& prefix, int64_t hidden,
                             const Variant& variant) {
  const AttentionShape& shape = model.attention;
  ParameterTable& table = model.table;
  AttentionMixer mixer;
  mixer.kv_layer = model.kv_layers++;
  mixer.qkv = add_projection(
      table, prefix,
      {{"q_proj", shape.query_width()}, {"k_proj", shape.kv_width()}, {"v_proj", shape.kv_width()}},
      hidden, variant.qkv_bias);
  if (variant.head_norms) {
    mixer.head_norms = {table.add({{prefix + "q_norm.weight", shape.head_dim}}),
                        table.add({{prefix + "k_norm.weight", shape.head_dim}})};
  }
  mixer.out =
      add_projection(table, prefix, {{"o_proj", hidden}}, shape.query_width(), variant.out_bias);
  return mixer;
}

SwiGluMixer add_mlp(ParameterTable& table, const std::string& prefix, int64_t hidden, int64_t width,
                    bool bias) {
  return {add_projection(table, prefix, {{"gate_proj", width}, {"up_proj", width}}, hidden, bias),
          add_projection(table, prefix, {{"down_proj", hidden}}, width, bias)};
}

Architecture dense_architecture(const JsonFields& config, const Variant& variant) {
  refuse_unsupported_options(config);
  const int64_t hidden = size(config, "hidden_size");
  const int64_t width = size(config, "intermediate_size");
  const int64_t layers = size(config, "num_hidden_layers", {}, 4096);

  Architecture model;
  model.vocab = size(config, "vocab_size");
  model.max_positions = size(config, "max_position_embeddings", 2048);
  model.norm_eps = config.get_or("rms_norm_eps", 1e-6F);
  if (!(model.norm_eps > 0)) config.refuse("rms_norm_eps", "must be positive");
  model.attention = read_attention(config, hidden, variant);
  model.rope_frequencies = read_rope_frequencies(config, model.attention.head_dim);

  ParameterTable& table = model.table;
  model.embedding = table.add({{"model.embed_tokens.weight", model.vocab}}, hidden);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string prefix = concat("model.layers.", layer, ".");
    model.blocks.push_back({table.add({{prefix + "input_layernorm.weight", hidden}}),
                            add_attention(model, prefix + "self_attn.", hidden, variant)});
    model.blocks.push_back({table.add({{prefix + "post_attention_layernorm.weight", hidden}}),
                            add_mlp(table, prefix + "mlp.", hidden, width, variant.mlp_bias)});
  }
  model.final_norm = table.add({{"model.norm.weight", hidden}});
  if (config.get_or("tie_word_embeddings", false)) {
    model.head = model.embedding;
    table.aliases.emplace_back("lm_head.weight", model.embedding);
  } else {
    model.head = table.add({{"lm_head.weight", model.vocab}}, hidden);
  }
  return model;
}

}  // namespace

Architecture llama_architecture(const JsonFields& config) {
  const bool bias = config.get_or("attention_bias", false);
  return dense_architecture(
      config, {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.get_or("mlp_bias", false)});
}

Architecture qwen2_architecture(const JsonFields& config) {
  return dense_architecture(config, {.qkv_bias = true});
}

Architecture qwen3_architecture(const JsonFields& config) {
  const bool bias = config.get_or("attention_bias", false);
  return dense_architecture(
      config, {.qkv_bias = bias, .out_bias = bias, .head_norms = true, .default_head_dim = 128});
}

}  // namespace samestep
