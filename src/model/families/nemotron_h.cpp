#include <map>

#include "core/json_fields.h"
#include "model/families/parts.h"
#include "model/files/config_json.h"
#include "model/layers/mamba.h"

// Nemotron-H: each layer is one of Mamba-2, attention without positions, experts or an MLP.
namespace samestep {
namespace {

// Published configs and transformers 5 spell some keys differently.
std::string either(const JsonFields& config, const char* first, const char* second) {
  return config.has(first) ? first : second;
}

// A letter for each layer, as in hybrid_override_pattern. transformers 5 writes a list of names.
std::string read_pattern(const JsonFields& config) {
  static const std::map<std::string, char> kLetters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                                    {"attention", '*'}, {"full_attention", '*'},
                                                    {"moe", 'E'},       {"mlp", '-'}};
  const std::string list = either(config, "layer_types", "layers_block_type");
  const bool listed = config.has(list);
  const std::string key = listed ? list : "hybrid_override_pattern";
  std::string pattern = listed ? "" : config.get<std::string>(key);
  for (const auto& name : config.get_or<std::vector<std::string>>(list, {})) {
    if (!kLetters.contains(name)) config.refuse(key, "has \"", name, "\": not supported");
    pattern += kLetters.at(name);
  }
  if (pattern.find_first_not_of("M*E-") != std::string::npos) {
    config.refuse(key, "may hold only M, *, E and -");
  }
  if (pattern.empty() || std::ssize(pattern) > kCountLimit) {
    config.refuse(key, "must give from 1 to ", kCountLimit, " layers");
  }
  return pattern;
}

void refuse_hybrid_options(const JsonFields& config) {
  if (config.has("mlp_hidden_act")) config.choose<bool>("mlp_hidden_act", {{"relu2", true}});
  if (config.has("mamba_hidden_act")) {
    config.choose<bool>("mamba_hidden_act", {{"silu", true}, {"swish", true}});
  }
  if (config.has("sliding_window")) config.refuse("sliding_window", "is not supported");
  refuse_dropout(config, "attention_dropout");
  refuse_dropout(config, "hidden_dropout");
  // time_step_min and its kin only shape a fresh model's dt_bias.
  const std::string key = either(config, "mamba_dt_limit", "time_step_limit");
  if (!config.has(key)) return;
  const nlohmann::json& limit = config.raw(key);
  if (!limit.is_array() || limit.size() != 2 || as_float(limit[0]) != 0 ||
      !(as_float(limit[1]) >= 1e30)) {
    config.refuse(key, "must be [0, Infinity], as Mamba's time step is not clamped");
  }
}

MambaOptions read_mamba(const JsonFields& config) {
  const std::string groups = either(config, "mamba_n_groups", "n_groups");
  const MambaShape shape{read_size(config, "mamba_num_heads", 128, kCountLimit),
                         read_size(config, "mamba_head_dim", 64, kCountLimit),
                         read_size(config, groups, 8, kCountLimit),
                         read_size(config, "ssm_state_size", 128, kCountLimit),
                         read_size(config, either(config, "mamba_d_conv", "conv_kernel"), 4, 64)};
  if (shape.heads % shape.groups != 0) config.refuse(groups, "must divide mamba_num_heads");
  return {shape, config.get_or("use_bias", false),
          config.get_or(either(config, "mamba_conv_bias", "use_conv_bias"), true)};
}

ExpertShape read_routed_experts(const JsonFields& config) {
  ExpertShape shape = read_experts(config, either(config, "num_local_experts", "n_routed_experts"),
                                   "moe_intermediate_size", config.get_or("norm_topk_prob", true));
  shape.hidden = read_size(config, "moe_latent_size", shape.hidden);
  shape.activation = Activation::kSquaredRelu;
  read_sigmoid_routing(config, shape);
  return shape;
}

MlpOptions read_mlp(const JsonFields& config, const std::string& width_key) {
  return {read_size(config, width_key), Activation::kSquaredRelu, config.get_or("mlp_bias", false)};
}

MoeOptions read_moe(const JsonFields& config, const std::string& prefix,
                    const HasTensor& has_tensor) {
  MoeOptions options{.stacked = find_stacked(has_tensor, prefix, Activation::kSquaredRelu),
                     .selection_bias = "gate.e_score_correction_bias",
                     .latent = config.has("moe_latent_size"),
                     .latent_bias = config.get_or("mlp_bias", false)};
  if (config.get_or<int64_t>("n_shared_experts", 1) != 0)
    options.shared = read_mlp(config, "moe_shared_expert_intermediate_size");
  return options;
}

LayerPtr add_hybrid_layer(Architecture& model, char letter, const std::string& prefix,
                          const JsonFields& config, const HasTensor& has_tensor) {
  if (letter == 'M') return add_mamba(model, prefix, read_mamba(config));
  if (letter == 'E') return add_moe(model, prefix, read_moe(config, prefix, has_tensor));
  if (letter == '-') return add_mlp(model, prefix, read_mlp(config, "intermediate_size"));
  const int64_t head_dim = read_size(config, "attention_head_dim", 128, kCountLimit);
  const bool bias = config.get_or("attention_bias", false);
  return add_attention(
      model, prefix,
      {.shape = read_attention(config, head_dim), .qkv_bias = bias, .out_bias = bias});
}

Architecture nemotron_h_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  refuse_hybrid_options(config);
  const std::string pattern = read_pattern(config);
  Architecture model;
  model.max_positions = read_size(config, "max_position_embeddings", 4096);
  model.norm_eps = read_positive(config, "layer_norm_epsilon", 1e-5F);
  if (pattern.find('E') != std::string::npos) {
    model.experts = read_routed_experts(config);
    config.read("router_aux_loss_coef", model.aux_loss_coeff);
  }
  model.table.passenger_prefixes = {"mtp."};

  // transformers 5 can also save under a root of its own.
  const std::string root = has_tensor("model.embeddings.weight") ? "model." : "backbone.";
  add_embedding(model, config, root + "embeddings.weight");
  for (size_t layer = 0; layer < pattern.size(); ++layer) {
    const std::string prefix = concat(root, "layers.", layer, ".");
    model.add_block(prefix, {"norm"}, [&] {
      return add_hybrid_layer(model, pattern[layer], prefix + "mixer.", config, has_tensor);
    });
  }
  add_head(model, config, root + "norm_f.weight");
  return model;
}

}  // namespace

Family nemotron_h_family() {
  return {nemotron_h_architecture,
          "vocab_size hidden_size intermediate_size max_position_embeddings layer_norm_epsilon "
          "tie_word_embeddings layers_block_type|layer_types|hybrid_override_pattern "
          "num_attention_heads num_key_value_heads head_dim|attention_head_dim attention_bias "
          "attention_dropout hidden_dropout sliding_window mlp_hidden_act mlp_bias "
          "mamba_hidden_act mamba_num_heads mamba_head_dim ssm_state_size use_bias "
          "n_groups|mamba_n_groups conv_kernel|mamba_d_conv use_conv_bias|mamba_conv_bias "
          "time_step_limit|mamba_dt_limit n_routed_experts|num_local_experts num_experts_per_tok "
          "n_shared_experts moe_intermediate_size moe_shared_expert_intermediate_size "
          "moe_latent_size n_group topk_group norm_topk_prob routed_scaling_factor "
          "router_aux_loss_coef"};
}

}  // namespace samestep
