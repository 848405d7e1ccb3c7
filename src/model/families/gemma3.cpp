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

// Multimodal checkpoints have the first, unless transformers 5 saved them in its own layout.
std::string find_root(const HasTensor& has_tensor) {
  for (const std::string root : {"language_model.model.", "model.language_model."}) {
    if (has_tensor(root + "embed_tokens.weight")) return root;
  }
  return "model.";
}

Architecture gemma3_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const AttentionOptions attention = read_gemma_attention(config);
  const int64_t head_dim = attention.shape.head_dim;
  const MlpOptions mlp{read_size(config, "intermediate_size"), Activation::kGeGlu};
  const auto add_feed_forward = [&](Architecture& model, const std::string& prefix, int64_t) {
    return add_mlp(model, prefix + "mlp.", mlp);
  };
  const int64_t interval = read_size(config, "sliding_window_pattern", 6);
  const std::string root = find_root(has_tensor);
  Architecture model = build(
      config, {.add_mixer = windowed_attention(config, attention, interval),
               .add_feed_forward = add_feed_forward,
               .ropes = {read_rope(config, head_dim, {.theta = 1e6}),
                         read_local_rope(config, head_dim, 1e4)},
               .root = root,
               .head = root.starts_with("language_model.") ? "language_model.lm_head.weight"
                                                           : "lm_head.weight",
               .activation = mlp.activation,
               .norm_offset = 1,
               .mixer_norms = {"input_layernorm", "post_attention_layernorm"},
               .feed_forward_norms = {"pre_feedforward_layernorm", "post_feedforward_layernorm"}});
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden()));
  model.table.passenger_prefixes = {"vision_tower.", "multi_modal_projector.",
                                    "model.vision_tower.", "model.multi_modal_projector."};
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
