#include "model/families/transformer.h"

#include "core/json_fields.h"
#include "model/families/rope_config.h"

namespace samestep {
namespace {

void refuse_unsupported_options(const JsonFields& config) {
  if (config.has("hidden_act"))
    config.choose<bool>("hidden_act", {{"silu", true}, {"swish", true}});
  for (const char* option : {"use_sliding_window", "rope_interleaved"}) {
    if (config.get_or(option, false)) config.refuse(option, "is not supported");
  }
  for (const std::string& type : config.get_or<std::vector<std::string>>("layer_types", {})) {
    if (type != "full_attention") config.refuse("layer_types", "has \"", type, "\": not supported");
  }
  refuse_dropout(config, "attention_dropout");
}

}  // namespace

AddFeedForward swiglu(const JsonFields& config, bool bias) {
  return [&config, bias](Architecture& model, const std::string& prefix, int64_t /*layer*/) {
    return add_mlp(model, prefix + "mlp.",
                   {read_size(config, "intermediate_size"), Activation::kSwiGlu, bias});
  };
}

Architecture transformer(const JsonFields& config, AttentionOptions attention,
                         const AddFeedForward& add_feed_forward, const ExpertShape& experts) {
  refuse_unsupported_options(config);
  const int64_t layers = read_size(config, "num_hidden_layers", {}, kCountLimit);

  Architecture model;
  model.max_positions = read_size(config, "max_position_embeddings", 2048);
  model.norm_eps = read_positive(config, "rms_norm_eps", 1e-6F);
  model.blocks_per_layer = 2;
  model.experts = experts;
  if (experts.experts > 0) config.read("router_aux_loss_coef", model.aux_loss_coeff);
  model.ropes = {read_rope_frequencies(config, attention.shape.head_dim)};
  attention.rope = 0;

  add_embedding(model, config, "model.embed_tokens.weight");
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string prefix = concat("model.layers.", layer, ".");
    model.add_block(prefix + "input_layernorm.weight",
                    [&] { return add_attention(model, prefix + "self_attn.", attention); });
    model.add_block(prefix + "post_attention_layernorm.weight",
                    [&] { return add_feed_forward(model, prefix, layer); });
  }
  add_head(model, config, "model.norm.weight");
  return model;
}

}  // namespace samestep
