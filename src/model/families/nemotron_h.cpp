#include <algorithm>
#include <map>

#include "core/json_fields.h"
#include "model/families/parts.h"
#include "model/files/config_json.h"

// Nemotron-H: each layer is one mixer, of Mamba-2, attention without positions, experts or an MLP.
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

MambaShape read_mamba(const JsonFields& config) {
  const std::string groups = either(config, "mamba_n_groups", "n_groups");
  const MambaShape shape{read_size(config, "mamba_num_heads", 128, kCountLimit),
                         read_size(config, "mamba_head_dim", 64, kCountLimit),
                         read_size(config, groups, 8, kCountLimit),
                         read_size(config, "ssm_state_size", 128, kCountLimit),
                         read_size(config, either(config, "mamba_d_conv", "conv_kernel"), 4, 64)};
  if (shape.heads % shape.groups != 0) config.refuse(groups, "must divide mamba_num_heads");
  return shape;
}

ExpertShape read_routed_experts(const JsonFields& config) {
  const auto groups = config.get_or<int64_t>("n_group", 1);
  const auto chosen = config.get_or<int64_t>("topk_group", 1);
  if (chosen < groups)
    config.refuse("n_group", "asks for group-limited routing, which is not supported");
  if (chosen > groups) config.refuse("topk_group", "must not be above n_group");
  ExpertShape shape = read_experts(config, either(config, "num_local_experts", "n_routed_experts"),
                                   "moe_intermediate_size", config.get_or("norm_topk_prob", true));
  shape.hidden = read_size(config, "moe_latent_size", shape.hidden);
  shape.activation = Activation::kSquaredRelu;
  shape.routing.scoring = Scoring::kSigmoid;
  shape.routing.scale = read_positive(config, "routed_scaling_factor", 1);
  return shape;
}

class Builder {
 public:
  Builder(const JsonFields& config, const HasTensor& has_tensor)
      : config_(config), has_tensor_(has_tensor), hidden_(read_size(config, "hidden_size")) {}

  Architecture build() && {
    const std::string pattern = read_pattern(config_);
    read_shapes(pattern);
    // transformers 5 can also save under a root of its own.
    const std::string root = has_tensor_("model.embeddings.weight") ? "model." : "backbone.";
    table_.passenger_prefix = "mtp.";
    model_.embedding = table_.add({{root + "embeddings.weight", model_.vocab}}, hidden_);
    for (size_t layer = 0; layer < pattern.size(); ++layer) {
      const std::string prefix = concat(root, "layers.", layer, ".");
      model_.blocks.push_back({table_.add({{prefix + "norm.weight", hidden_}}),
                               add_mixer(pattern[layer], prefix + "mixer.")});
    }
    model_.final_norm = table_.add({{root + "norm_f.weight", hidden_}});
    add_head(model_, config_, hidden_);
    return std::move(model_);
  }

 private:
  void read_shapes(const std::string& pattern) {
    const auto has = [&](char letter) { return std::ranges::count(pattern, letter) > 0; };
    model_.vocab = read_size(config_, "vocab_size");
    model_.max_positions = read_size(config_, "max_position_embeddings", 4096);
    model_.norm_eps = read_positive(config_, "layer_norm_epsilon", 1e-5F);
    if (has('M')) model_.mamba = read_mamba(config_);
    if (has('E')) model_.experts = read_routed_experts(config_);
    if (has('E')) config_.read("router_aux_loss_coef", model_.aux_loss_coeff);
    if (has('*')) {
      const int64_t head_dim = read_size(config_, "attention_head_dim", 128, kCountLimit);
      model_.attention = read_attention(config_, hidden_, {.default_head_dim = head_dim});
    }
  }

  Mixer add_mixer(char letter, const std::string& prefix) {
    if (letter == 'M') return add_mamba(prefix);
    if (letter == 'E') return add_moe(prefix);
    if (letter == '-') return add_dense(prefix, "intermediate_size");
    const bool bias = config_.get_or("attention_bias", false);
    return add_attention(model_, prefix, hidden_, {.qkv_bias = bias, .out_bias = bias});
  }

  // These few values decide a choice or sit in an exponent, where BF16's steps are too coarse.
  ParameterId add_unrounded(const std::string& name, int64_t size, Role role = Role::kOrdinary) {
    const ParameterId id = table_.add({{name, size}});
    table_.parameters[id].role = role;
    table_.parameters[id].unrounded = true;
    return id;
  }

  MambaMixer add_mamba(const std::string& prefix) {
    const MambaShape& shape = model_.mamba;
    const bool bias = config_.get_or("use_bias", false);
    MambaMixer mixer;
    mixer.state_layer = model_.state_layers++;
    mixer.in = add_projection(table_, prefix, {{"in_proj", shape.width()}}, hidden_, bias);
    const int64_t channels = shape.channels();
    mixer.taps = table_.add({{prefix + "conv1d.weight", channels, channels}}, shape.taps, channels);
    table_.parameters.back().role = Role::kConvolution;
    if (config_.get_or(either(config_, "mamba_conv_bias", "use_conv_bias"), true)) {
      mixer.conv_bias = table_.add({{prefix + "conv1d.bias", channels}});
    }
    mixer.dt_bias = add_unrounded(prefix + "dt_bias", shape.heads);
    mixer.a_log = add_unrounded(prefix + "A_log", shape.heads);
    mixer.skip = add_unrounded(prefix + "D", shape.heads);
    mixer.norm = table_.add({{prefix + "norm.weight", shape.inner()}});
    mixer.out = add_projection(table_, prefix, {{"out_proj", hidden_}}, shape.inner(), bias);
    return mixer;
  }

  MlpMixer add_dense(const std::string& prefix, const std::string& width_key) {
    return add_mlp(table_, prefix,
                   {hidden_, read_size(config_, width_key), Activation::kSquaredRelu, mlp_bias()});
  }

  ExpertMixer add_moe(const std::string& prefix) {
    const ExpertShape& shape = model_.experts;
    ExpertMixer mixer = add_router(model_, prefix + "gate.weight", hidden_);
    table_.parameters[mixer.router.weight].unrounded = true;
    mixer.selection_bias =
        add_unrounded(prefix + "gate.e_score_correction_bias", shape.experts, Role::kSelectionBias);
    add_experts(model_, prefix + "experts.", has_tensor_, mixer);
    if (config_.get_or<int64_t>("n_shared_experts", 1) != 0) {
      mixer.shared = add_dense(prefix + "shared_experts.", "moe_shared_expert_intermediate_size");
    }
    if (config_.has("moe_latent_size")) {
      mixer.latent = {
          add_projection(table_, prefix, {{"fc1_latent_proj", shape.hidden}}, hidden_, mlp_bias()),
          add_projection(table_, prefix, {{"fc2_latent_proj", hidden_}}, shape.hidden, mlp_bias())};
    }
    return mixer;
  }

  bool mlp_bias() const { return config_.get_or("mlp_bias", false); }

  const JsonFields& config_;
  const HasTensor& has_tensor_;
  int64_t hidden_;
  Architecture model_;
  ParameterTable& table_ = model_.table;
};

Architecture nemotron_h_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  refuse_hybrid_options(config);
  return Builder(config, has_tensor).build();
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
