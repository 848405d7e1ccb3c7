#include <cmath>
#include <map>

#include "core/json_fields.h"
#include "model/families/transformer.h"
#include "model/layers/normed_attention.h"
#include "model/layers/per_layer_inputs.h"
#include "model/layers/side_by_side.h"

// Gemma 4: as Gemma 3, with wider heads where there is no window. Its E sizes have per-layer inputs
// and share keys and values among their last layers, and its MoE has experts beside each MLP.
namespace samestep {
namespace {

constexpr const char* kGemma4Defaults = R"({
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
  "sliding_window": 512, "max_position_embeddings": 131072, "tie_word_embeddings": true,
  "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256})";
constexpr const char* kByLayer = "per_layer_config";

// Published configs give the global layers' sizes once. transformers 5 lists them for each layer.
AttentionShape read_global_shape(const JsonFields& config, AttentionShape shape,
                                 const std::vector<std::string>& types) {
  if (!config.has(kByLayer)) {
    shape.head_dim = read_size(config, "global_head_dim", {}, kCountLimit);
    if (config.get_or("attention_k_eq_v", false))
      shape.kv_heads = read_size(config, "num_global_key_value_heads", shape.kv_heads);
    return shape;
  }
  const nlohmann::json& listed = config.raw(kByLayer);
  const JsonFields sections = config.section(kByLayer);
  if (listed.empty()) return shape;
  const std::string first = listed.begin().key();
  const auto is_global = [&](const auto& entry) {
    const auto layer = static_cast<size_t>(std::strtoll(entry.key().c_str(), nullptr, 10));
    return layer < types.size() && types[layer] == kFullAttention && entry.value() == listed[first];
  };
  const JsonFields sizes = sections.section(first);
  if (std::ssize(listed) != std::ranges::count(types, kFullAttention) ||
      !std::all_of(listed.items().begin(), listed.items().end(), is_global))
    config.refuse(kByLayer, "must give every full_attention layer the same sizes, and no other");
  for (const auto& [key, value] : listed[first].items()) {
    if (key != "head_dim" && key != "num_key_value_heads") sizes.refuse(key, "is not supported");
  }
  shape.head_dim = read_size(sizes, "head_dim", shape.head_dim, kCountLimit);
  shape.kv_heads = read_size(sizes, "num_key_value_heads", shape.kv_heads);
  return shape;
}

class Gemma4 {
 public:
  Gemma4(const JsonFields& config, const HasTensor& has_tensor)
      : config_(config),
        root_(has_tensor("model.language_model.embed_tokens.weight") ? "model.language_model."
                                                                     : "model."),
        types_(read_layer_types(config, "sliding_attention", 6)),
        first_shared_(std::ssize(types_) - config.get_or<int64_t>("num_kv_shared_layers", 0)),
        local_(read_attention(config)) {
    types_.back() = kFullAttention;  // As in transformers.
    local_.scale = 1;
    global_ = read_global_shape(config, local_, types_);
    if (global_.head_dim % 2 != 0 || global_.heads % global_.kv_heads != 0)
      config.refuse(
          "global_head_dim",
          "must be even, and the global layers' key-value heads must divide num_attention_heads");
    local_.window = read_size(config, "sliding_window");
  }

  Architecture architecture() {
    require_rope_section(config_);
    const char* both_ways = "use_bidirectional_attention";  // Only images' tokens may look ahead.
    if (config_.has(both_ways)) config_.choose<bool>(both_ways, {{"vision", true}});
    Architecture model =
        build(config_,
              {.add_mixer = std::bind_front(&Gemma4::add_mixer, this),
               .add_feed_forward = std::bind_front(&Gemma4::add_feed_forward, this),
               .experts = read_gemma_experts(),
               .ropes = {read_rope(config_, global_.head_dim, {.theta = 1e6}),
                         read_local_rope(config_, local_.head_dim, 1e4)},
               .root = root_,
               .activation = Activation::kGeGlu,
               .mixer_norms = {"input_layernorm", "post_attention_layernorm"},
               .feed_forward_norms = {has_experts() ? "" : kMlpNorm, "post_feedforward_layernorm"},
               .finish_layer = std::bind_front(&Gemma4::finish_layer, this)});
    for (int64_t layer = first_shared_; layer < model.layers(); ++layer)
      model.blocks[layer * model.blocks_per_layer].cache_owner =
          source_of(layer) * model.blocks_per_layer;
    if (!inputs_.empty()) add_prologue(model);
    model.embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
    if (config_.has("final_logit_softcapping"))
      model.logit_cap = read_positive(config_, "final_logit_softcapping", 0);
    model.has_old_rope_keys = false;
    for (const char* part : {"vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."})
      model.table.passenger_prefixes.push_back(concat("model.", part));
    return model;
  }

 private:
  static constexpr const char* kMlpNorm = "pre_feedforward_layernorm";

  bool has_experts() const { return config_.get_or("enable_moe_block", false); }

  ExpertShape read_gemma_experts() const {
    if (!has_experts()) return {};
    const int64_t experts = read_size(config_, "num_experts", {}, kCountLimit);
    return {experts,
            read_size(config_, "hidden_size"),
            read_size(config_, "moe_intermediate_size"),
            {read_size(config_, "top_k_experts", {}, experts), /*renormalise=*/true},
            Activation::kGeGlu};
  }

  // The last layer of the same type that has keys and values of its own.
  int64_t source_of(int64_t layer) const {
    for (int64_t source = std::min(first_shared_, std::ssize(types_)) - 1; source >= 0; --source) {
      if (types_[source] == types_[layer]) return source;
    }
    config_.refuse("num_kv_shared_layers", "leaves no ", types_[layer], " layer to share");
  }

  LayerPtr add_mixer(Architecture& model, const std::string& prefix, int64_t layer) {
    const bool is_global = types_[layer] == kFullAttention;
    NormedAttentionOptions options{is_global ? global_ : local_, is_global ? 0U : 1U,
                                   config_.get_or("attention_bias", false),
                                   !is_global || !config_.get_or("attention_k_eq_v", false)};
    if (layer >= first_shared_) {
      options.takes = given_.at(source_of(layer));
      // Published checkpoints have these all the same.
      for (const char* unused : {"k_proj.", "v_proj.", "k_norm."})
        model.table.passenger_prefixes.push_back(concat(prefix, "self_attn.", unused));
    } else if (first_shared_ < std::ssize(types_) && source_of(layer) == layer) {
      const Band columns{options.shape.kv_heads, 1, options.shape.head_dim};
      options.gives = given_[layer] = {model.add_carried(columns), model.add_carried(columns)};
    }
    return add_normed_attention(model, prefix + "self_attn.", options);
  }

  LayerPtr add_feed_forward(Architecture& model, const std::string& prefix, int64_t layer) const {
    const bool is_wide = layer >= first_shared_ && config_.get_or("use_double_wide_mlp", false);
    const MlpOptions mlp{read_size(config_, "intermediate_size") * (is_wide ? 2 : 1),
                         Activation::kGeGlu};
    const auto dense = [&] { return add_mlp(model, prefix + "mlp.", mlp); };
    if (!has_experts()) return dense();
    const MoeOptions moe{.router = "router.proj.weight",
                         .stacked = stacked_names(mlp.activation),
                         .scales = RouterScales{"router.scale", "router.per_expert_scale",
                                                "pre_feedforward_layernorm_2.weight"}};
    const auto sparse = [&] { return add_moe(model, prefix, moe); };
    return side_by_side(model,
                        {model.new_block(prefix, {kMlpNorm, "post_feedforward_layernorm_1"}, dense),
                         model.new_block(prefix, {"", "post_feedforward_layernorm_2"}, sparse)});
  }

  void finish_layer(Architecture& model, const std::string& prefix) {
    if (const char* width = "hidden_size_per_layer_input"; config_.get_or<int64_t>(width, 0) != 0) {
      inputs_.push_back(model.add_carried({read_size(config_, width, {}, kCountLimit)}));
      model.add_block(prefix, {"", "post_per_layer_input_norm"},
                      [&] { return add_per_layer_gate(model, prefix, inputs_.back()); });
    }
    model.scale_last_block(prefix + "layer_scalar");
  }

  void add_prologue(Architecture& model) const {
    const int64_t vocab = read_size(config_, "vocab_size_per_layer_input");
    if (vocab < model.vocab) config_.refuse("vocab_size_per_layer_input", "is below vocab_size");
    model.prologue = model.new_block(
        root_, {}, [&] { return add_per_layer_embedding(model, root_, vocab, inputs_); });
  }

  const JsonFields& config_;
  std::string root_;
  std::vector<std::string> types_;
  int64_t first_shared_;
  AttentionShape local_;
  AttentionShape global_;
  std::map<int64_t, CarriedKeys> given_;  // By layer.
  std::vector<size_t> inputs_;
};

Architecture gemma4_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  return Gemma4(config, has_tensor).architecture();
}

}  // namespace

Family gemma4_family() {
  return {
      gemma4_architecture,
      concat(kTransformerSettings, " attention_bias hidden_activation sliding_window ",
             "rope_local_base_freq per_layer_config global_head_dim num_global_key_value_heads ",
             "attention_k_eq_v num_kv_shared_layers use_double_wide_mlp final_logit_softcapping ",
             "use_bidirectional_attention hidden_size_per_layer_input vocab_size_per_layer_input ",
             "enable_moe_block num_experts top_k_experts moe_intermediate_size"),
      kGemma4Defaults};
}

}  // namespace samestep
