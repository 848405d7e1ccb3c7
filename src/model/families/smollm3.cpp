#include "core/json_fields.h"
#include "model/families/transformer.h"

// SmolLM3: Llama, with some layers that have no positions.
namespace samestep {
namespace {

// Despite its name, the list has a 1 for each layer with RoPE.
bool has_rope(const JsonFields& config, int64_t layer) {
  const std::string key = "no_rope_layers";
  if (!config.has(key)) return (layer + 1) % read_size(config, "no_rope_layer_interval", 4) != 0;
  const auto flags = config.get<std::vector<int64_t>>(key);
  if (layer >= std::ssize(flags)) config.refuse(key, "must have an entry for each layer");
  return flags[layer] != 0;
}

Architecture smollm3_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  require_full_attention(config);
  const AttentionShape shape = read_attention(config);
  const bool bias = config.get_or("attention_bias", false);
  const auto add_mixer = [&](Architecture& model, const std::string& prefix, int64_t layer) {
    const auto rope = has_rope(config, layer) ? std::optional<size_t>(0) : std::nullopt;
    return add_attention(model, prefix + "self_attn.", {shape, rope, bias, bias});
  };
  return build(config, {.add_mixer = add_mixer,
                        .add_feed_forward = swiglu(config, config.get_or("mlp_bias", false)),
                        .ropes = {read_rope(config, shape.head_dim, {.theta = 2e6})}});
}

}  // namespace

Family smollm3_family() {
  return {smollm3_architecture,
          concat(kTransformerSettings, kQwenWindowSettings,
                 " attention_bias mlp_bias no_rope_layers no_rope_layer_interval"),
          R"({"max_position_embeddings": 32768, "tie_word_embeddings": true})"};
}

}  // namespace samestep
