#include <cmath>

#include "core/json_fields.h"
#include "model/families/transformer.h"

// Gemma 3: norms on both sides of each branch, GeGLU, and a sliding window in five layers of six.
namespace samestep {
namespace {

// The published multimodal configs leave most of these out.
constexpr const char* kGemma3Defaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
  "max_position_embeddings": 131072, "tie_word_embeddings": true})";

AttentionOptions read_gemma_attention(const JsonFields& config) {
  const bool bias = config.get_or("attention_bias", false);
  AttentionShape shape = read_attention(config);
  shape.scale = 1 / std::sqrt(read_positive(config, "query_pre_attn_scalar", 256));
  return {shape, 0, bias, bias, QkNorm::kOfEachHead};
}

Architecture gemma3_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const AttentionOptions attention = read_gemma_attention(config);
  const int64_t head_dim = attention.shape.head_dim;
  const MlpOptions mlp{read_size(config, "intermediate_size"), Activation::kGeGlu};
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t) {
    return add_mlp(model, prefix + "mlp.", mlp);
  };
  const int64_t interval = read_size(config, "sliding_window_pattern", 6);
  const TextNames names = find_text_names(has_tensor);
  Architecture model = build(
      config, {.add_mixer = windowed_attention(config, attention, interval),
               .add_feed_forward = add_feed_forward,
               .ropes = {read_rope(config, head_dim, {.theta = 1e6}),
                         read_local_rope(config, head_dim, 1e4)},
               .root = names.root,
               .head = names.head,
               .activation = mlp.activation,
               .norm_offset = 1,
               .mixer_norms = {"input_layernorm", "post_attention_layernorm"},
               .feed_forward_norms = {"pre_feedforward_layernorm", "post_feedforward_layernorm"}});
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
  model.table.passenger_prefixes = names.passengers;
  return model;
}

}  // namespace

Family gemma3_family() {
  return {gemma3_architecture,
          concat(kTransformerSettings, " attention_bias hidden_activation query_pre_attn_scalar ",
                 "sliding_window sliding_window_pattern rope_local_base_freq"),
          kGemma3Defaults};
}

}  // namespace samestep
