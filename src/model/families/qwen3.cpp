#include "core/json_fields.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

Architecture qwen3_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  const bool bias = config.get_or("attention_bias", false);
  const AttentionShape shape = read_attention(config, /*default_head_dim=*/128);
  return transformer(
      config, {.shape = shape, .qkv_bias = bias, .out_bias = bias, .qk_norm = QkNorm::kOfEachHead},
      swiglu(config));
}

}  // namespace

Family qwen3_family() {
  return {qwen3_architecture, concat(kTransformerSettings, kQwenWindowSettings, " attention_bias")};
}

}  // namespace samestep
