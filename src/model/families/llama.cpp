#include "core/json_fields.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

Architecture llama_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  const bool bias = config.get_or("attention_bias", false);
  return transformer(config, {.shape = read_attention(config), .qkv_bias = bias, .out_bias = bias},
                     swiglu(config, config.get_or("mlp_bias", false)));
}

}  // namespace

Family llama_family() {
  return {llama_architecture, concat(kTransformerSettings, " attention_bias mlp_bias")};
}

}  // namespace samestep
