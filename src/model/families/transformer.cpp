#include "model/families/transformer.h"

#include "core/json_fields.h"

namespace samestep {
namespace {

constexpr const char* kLayerTypes = "layer_types";

int64_t read_layers(const JsonFields& config) {
  return read_size(config, "num_hidden_layers", {}, kCountLimit);
}

void refuse_unsupported_options(const JsonFields& config, Activation activation) {
  for (const char* key : {"hidden_act", "hidden_activation"}) {
    if (!config.has(key)) continue;
    activation == Activation::kGeGlu ? config.choose<bool>(key, {{"gelu_pytorch_tanh", true}})
                                     : config.choose<bool>(key, {{"silu", true}, {"swish", true}});
  }
  for (const char* option : {"use_sliding_window", "rope_interleaved"}) {
    if (config.get_or(option, false)) config.refuse(option, "is not supported");
  }
  refuse_dropout(config, "attention_dropout");
}

std::vector<std::string> listed_types(const JsonFields& config, const std::string& other) {
  auto types = config.get_or<std::vector<std::string>>(kLayerTypes, {});
  for (const std::string& type : types) {
    if (type != kFullAttention && type != other)
      config.refuse(kLayerTypes, "has \"", type, "\": not supported");
  }
  return types;
}

}  // namespace

void require_full_attention(const JsonFields& config) { listed_types(config, kFullAttention); }

std::vector<std::string> read_layer_types(const JsonFields& config, const std::string& other,
                                          int64_t interval) {
  std::vector<std::string> types = listed_types(config, other);
  const int64_t layers = read_layers(config);
  if (config.has(kLayerTypes) && std::ssize(types) != layers)
    config.refuse(kLayerTypes, "has ", types.size(), " entries, but num_hidden_layers is ", layers);
  while (std::ssize(types) < layers)
    types.push_back((std::ssize(types) + 1) % interval == 0 ? kFullAttention : other);
  return types;
}

AddLayer windowed_attention(const JsonFields& config, const AttentionOptions& options,
                            int64_t interval) {
  const std::vector<std::string> types = read_layer_types(config, "sliding_attention", interval);
  const int64_t window = config.has("sliding_window") ? read_size(config, "sliding_window") : 0;
  return [=](Architecture& model, const std::string& prefix, int64_t layer) {
    AttentionOptions own = options;
    if (types[layer] != kFullAttention) {
      own.shape.window = window;
      own.rope = model.ropes.size() - 1;
    }
    return add_attention(model, prefix + "self_attn.", own);
  };
}

void require_rope_section(const JsonFields& config) {
  if (!config.has("rope_scaling") && !config.has("rope_parameters"))
    config.refuse("rope_parameters", "is missing. Copy it from the published model's config.json");
}

AddLayer swiglu(const JsonFields& config, bool bias) {
  return [&config, bias](Architecture& model, const std::string& prefix, int64_t /*layer*/) {
    return add_mlp(model, prefix + "mlp.",
                   {read_size(config, "intermediate_size"), Activation::kSwiGlu, bias});
  };
}

// Published checkpoints have the first. transformers 5 can save its own layout, the second.
TextNames find_text_names(const HasTensor& has_tensor) {
  if (has_tensor("language_model.model.embed_tokens.weight"))
    return {"language_model.model.", "language_model.lm_head.weight"};
  if (has_tensor("model.language_model.embed_tokens.weight")) return {"model.language_model."};
  return {};
}

Architecture build(const JsonFields& config, const DecoderStack& stack) {
  refuse_unsupported_options(config, stack.activation);
  const int64_t layers = read_layers(config);

  Architecture model;
  model.max_positions = read_size(config, "max_position_embeddings", 2048);
  model.norm_eps = read_positive(config, "rms_norm_eps", 1e-6F);
  model.norm_offset = stack.norm_offset;
  model.experts = stack.experts;
  if (stack.experts.experts > 0) config.read("router_aux_loss_coef", model.aux_loss_coeff);
  model.ropes = stack.ropes;

  add_embedding(model, config, stack.root + "embed_tokens.weight");
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string prefix = concat(stack.root, "layers.", layer, ".");
    model.add_block(prefix, stack.mixer_norms,
                    [&] { return stack.add_mixer(model, prefix, layer); });
    model.add_block(prefix, stack.feed_forward_norms,
                    [&] { return stack.add_feed_forward(model, prefix, layer); });
    if (stack.finish_layer) stack.finish_layer(model, prefix);
  }
  model.blocks_per_layer = std::ssize(model.blocks) / layers;
  add_head(model, config, stack.root + "norm.weight", stack.head);
  return model;
}

Architecture transformer(const JsonFields& config, AttentionOptions attention,
                         const AddLayer& add_feed_forward, const ExpertShape& experts) {
  require_full_attention(config);
  attention.rope = 0;
  const auto add_mixer = [&](Architecture& model, const std::string& prefix, int64_t /*layer*/) {
    return add_attention(model, prefix + "self_attn.", attention);
  };
  return build(
      config,
      {add_mixer, add_feed_forward, experts, {read_rope(config, attention.shape.head_dim)}});
}

}  // namespace samestep
