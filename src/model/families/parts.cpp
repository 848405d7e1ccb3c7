#include "model/families/parts.h"

#include <cmath>

#include "core/json_fields.h"

namespace samestep {
namespace {

std::vector<StoredTensor> first_modules(Activation activation, int64_t width) {
  if (activation == Activation::kSquaredRelu) return {{"up_proj", width}};
  return {{"gate_proj", width}, {"up_proj", width}};
}

}  // namespace

int64_t read_size(const JsonFields& config, const std::string& key, std::optional<int64_t> fallback,
                  int64_t limit) {
  const int64_t value = fallback ? config.get_or(key, *fallback) : config.get<int64_t>(key);
  if (value < 1 || value > limit) config.refuse(key, "must be from 1 to ", limit, ", not ", value);
  return value;
}

float read_positive(const JsonFields& config, const std::string& key, float fallback) {
  const float value = config.get_or(key, fallback);
  if (!(value > 0)) config.refuse(key, "must be positive");
  return value;
}

void refuse_dropout(const JsonFields& config, const std::string& key) {
  if (config.get_or(key, 0.0) == 0) return;
  config.refuse(key, "would make sampler and trainer disagree. Set it to 0 in ",
                "policy.hf_config_overrides");
}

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

void add_head(Architecture& model, const JsonFields& config, int64_t hidden) {
  if (config.get_or("tie_word_embeddings", false)) {
    model.head = model.embedding;
    model.table.aliases.emplace_back("lm_head.weight", model.embedding);
  } else {
    model.head = model.table.add({{"lm_head.weight", model.vocab}}, hidden);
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

MlpMixer add_mlp(ParameterTable& table, const std::string& prefix, const MlpShape& shape) {
  const auto [hidden, width, activation, bias] = shape;
  return {activation, add_projection(table, prefix, first_modules(activation, width), hidden, bias),
          add_projection(table, prefix, {{"down_proj", hidden}}, width, bias)};
}

ExpertShape read_experts(const JsonFields& config, const std::string& experts_key,
                         const std::string& width_key, bool renormalise) {
  const int64_t experts = read_size(config, experts_key, {}, kCountLimit);
  return {experts,
          read_size(config, "hidden_size"),
          read_size(config, width_key),
          {read_size(config, "num_experts_per_tok", {}, experts), renormalise}};
}

ExpertMixer add_router(Architecture& model, const std::string& name, int64_t inputs) {
  ExpertMixer mixer;
  mixer.routed_layer = model.routed_layers++;
  mixer.router.weight = model.table.add({{name, model.experts.experts}}, inputs);
  model.table.parameters.back().role = Role::kRouter;
  return mixer;
}

void add_stacked_experts(Architecture& model, const std::string& up, const std::string& down,
                         ExpertMixer& mixer) {
  const auto [experts, hidden, width, routing, activation] = model.experts;
  const int64_t matrices = experts * first_projections(activation);
  mixer.up = model.table.add({{up, matrices * width, experts}}, hidden, matrices);
  mixer.down = model.table.add({{down, experts * hidden, experts}}, width, experts);
}

void add_experts(Architecture& model, const std::string& prefix, const HasTensor& has_tensor,
                 ExpertMixer& mixer) {
  const auto [experts, hidden, width, routing, activation] = model.experts;
  mixer.module = prefix;
  const std::string stacked =
      prefix + (activation == Activation::kSwiGlu ? "gate_up_proj" : "up_proj");
  if (has_tensor(stacked)) return add_stacked_experts(model, stacked, prefix + "down_proj", mixer);
  std::vector<StoredTensor> up;
  std::vector<StoredTensor> down;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const StoredTensor& module : first_modules(activation, width)) {
      up.push_back({concat(prefix, expert, ".", module.name, ".weight"), width});
    }
    down.push_back({concat(prefix, expert, ".down_proj.weight"), hidden});
  }
  mixer.up = model.table.add(up, hidden, std::ssize(up));
  mixer.down = model.table.add(down, width, experts);
}

}  // namespace samestep
