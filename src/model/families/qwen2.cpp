#include "core/json_fields.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

Architecture qwen2_architecture(const JsonFields& config, const HasTensor& /*has_tensor*/) {
  return transformer(config, {.shape = read_attention(config), .qkv_bias = true}, swiglu(config));
}

}  // namespace

Family qwen2_family() {
  return {qwen2_architecture, concat(kTransformerSettings, kQwenWindowSettings)};
}

}  // namespace samestep
