#include "core/json_fields.h"
#include "model/families/transformer.h"

// OLMo 3: norms come after each branch, and three layers in four have a sliding window.
namespace samestep {
namespace {

Architecture olmo3_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  const bool bias = config.get_or("attention_bias", false);
  const AttentionOptions attention{read_attention(config), 0, bias, bias, QkNorm::kOfAllHeads};
  const Rope rope = read_rope(config, attention.shape.head_dim, {.theta = 5e5});
  return build(config,
               {.add_mixer = windowed_attention(config, attention, 4),
                .add_feed_forward = swiglu(config),
                .ropes = {rope, read_local_rope(config, attention.shape.head_dim, rope.theta)},
                .mixer_norms = {"", "post_attention_layernorm"},
                .feed_forward_norms = {"", "post_feedforward_layernorm"}});
}

}  // namespace

Family olmo3_family() {
  return {olmo3_architecture,
          concat(kTransformerSettings, " attention_bias sliding_window rope_local_base_freq"),
          R"({"rms_norm_eps": 1e-5, "sliding_window": 4096})"};
}

}  // namespace samestep
