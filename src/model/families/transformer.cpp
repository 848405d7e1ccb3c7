#include "model/families/transformer.h"

#include <cmath>

#include "core/json_fields.h"
#include "model/rope.h"

namespace samestep {
namespace {

constexpr int64_t kCountLimit = 4096;  // Of layers, heads, a head's dimensions or experts.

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

AttentionShape read_attention(const JsonFields& config, int64_t hidden,
                              const AttentionVariant& variant) {
  const int64_t heads = read_size(config, "num_attention_heads", {}, kCountLimit);
  const int64_t kv_heads = read_size(config, "num_key_value_heads", heads, kCountLimit);
  const int64_t head_dim =
      read_size(config, "head_dim", variant.default_head_dim.value_or(hidden / heads), kCountLimit);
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
                             const AttentionVariant& variant) {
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

}  // namespace

int64_t read_size(const JsonFields& config, const std::string& key, std::optional<int64_t> fallback,
                  int64_t limit) {
  const int64_t value = fallback ? config.get_or(key, *fallback) : config.get<int64_t>(key);
  if (value < 1 || value > limit) config.refuse(key, "must be from 1 to ", limit, ", not ", value);
  return value;
}

SwiGluMixer add_mlp(ParameterTable& table, const std::string& prefix, const JsonFields& config,
                    bool bias) {
  const int64_t hidden = read_size(config, "hidden_size");
  const int64_t width = read_size(config, "intermediate_size");
  return {add_projection(table, prefix, {{"gate_proj", width}, {"up_proj", width}}, hidden, bias),
          add_projection(table, prefix, {{"down_proj", hidden}}, width, bias)};
}

ExpertSizes read_expert_sizes(const JsonFields& config, const std::string& experts_key,
                              const std::string& width_key, bool renormalise) {
  const int64_t experts = read_size(config, experts_key, {}, kCountLimit);
  return {experts,
          read_size(config, "hidden_size"),
          read_size(config, width_key),
          {read_size(config, "num_experts_per_tok", {}, experts), renormalise}};
}

ExpertMixer add_router(ParameterTable& table, const std::string& name, const ExpertSizes& sizes) {
  const ParameterId router = table.add({{name, sizes.experts}}, sizes.hidden);
  table.parameters[router].is_router = true;
  return {{router, std::nullopt}, sizes.routing};
}

void add_stacked_experts(ParameterTable& table, const std::string& gate_up, const std::string& down,
                         const ExpertSizes& sizes, ExpertMixer& mixer) {
  const auto [experts, hidden, width, routing] = sizes;
  mixer.gate_up = table.add({{gate_up, experts * 2 * width, experts}}, hidden, 2 * experts);
  mixer.down = table.add({{down, experts * hidden, experts}}, width, experts);
}

Architecture transformer(const JsonFields& config, const AttentionVariant& variant,
                         const AddFeedForward& add_feed_forward) {
  refuse_unsupported_options(config);
  const int64_t hidden = read_size(config, "hidden_size");
  const int64_t layers = read_size(config, "num_hidden_layers", {}, kCountLimit);

  Architecture model;
  model.vocab = read_size(config, "vocab_size");
  model.max_positions = read_size(config, "max_position_embeddings", 2048);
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
                            add_feed_forward(table, prefix, layer)});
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

}  // namespace samestep
