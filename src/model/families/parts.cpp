#include "model/families/parts.h"

#include <cmath>

#include "core/json_fields.h"

namespace samestep {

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

AttentionShape read_attention(const JsonFields& config, std::optional<int64_t> default_head_dim) {
  const int64_t hidden = read_size(config, "hidden_size");
  const int64_t heads = read_size(config, "num_attention_heads", {}, kCountLimit);
  const int64_t kv_heads = read_size(config, "num_key_value_heads", heads, kCountLimit);
  const int64_t head_dim =
      read_size(config, "head_dim", default_head_dim.value_or(hidden / heads), kCountLimit);
  if (heads % kv_heads != 0)
    config.refuse("num_key_value_heads", "must divide num_attention_heads");
  if (head_dim % 2 != 0) config.refuse("head_dim", "must be even");
  return {heads, kv_heads, head_dim,
          static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim)))};
}

ExpertShape read_experts(const JsonFields& config, const std::string& experts_key,
                         const std::string& width_key, bool renormalise) {
  const int64_t experts = read_size(config, experts_key, {}, kCountLimit);
  return {experts,
          read_size(config, "hidden_size"),
          read_size(config, width_key),
          {read_size(config, "num_experts_per_tok", {}, experts), renormalise}};
}

void read_sigmoid_routing(const JsonFields& config, ExpertShape& shape) {
  Routing& routing = shape.routing;
  routing.scoring = Scoring::kSigmoid;
  routing.scale = read_positive(config, "routed_scaling_factor", 1);
  routing.groups = read_size(config, "n_group", 1, shape.experts);
  routing.top_groups = read_size(config, "topk_group", 1);
  if (routing.top_groups > routing.groups) config.refuse("topk_group", "must not be above n_group");
  if (!routing.limits_groups()) return;
  const int64_t size = shape.experts / routing.groups;
  if (shape.experts % routing.groups != 0 || size < 2)
    config.refuse("n_group", "must divide the ", shape.experts,
                  " experts into groups of 2 or more");
  if (routing.top_groups * size < routing.top_k)
    config.refuse("topk_group", "leaves fewer experts than num_experts_per_tok");
}

std::optional<StackedExperts> find_stacked(const HasTensor& has_tensor, const std::string& prefix,
                                           Activation activation) {
  const StackedExperts names = stacked_names(activation);
  return has_tensor(prefix + names.up) ? std::optional(names) : std::nullopt;
}

void add_embedding(Architecture& model, const JsonFields& config, const std::string& name) {
  model.vocab = read_size(config, "vocab_size");
  model.embedding = model.table.add({{name, model.vocab}}, read_size(config, "hidden_size"),
                                    {.rows = {Band{model.vocab}}});
}

void add_head(Architecture& model, const JsonFields& config, const std::string& norm_name,
              const std::string& head_name) {
  model.final_norm = model.add_norm(norm_name, model.hidden());
  if (config.get_or("tie_word_embeddings", false)) {
    model.head = model.embedding;
    model.table.aliases.emplace_back(head_name, model.embedding);
  } else {
    model.head =
        model.table.add({{head_name, model.vocab}}, model.hidden(), {.rows = {Band{model.vocab}}});
  }
}

}  // namespace samestep
