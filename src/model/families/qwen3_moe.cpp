#include "core/json_fields.h"
#include "model/families/families.h"
#include "model/families/transformer.h"

namespace samestep {
namespace {

// Published checkpoints have a tensor for each expert. transformers 5 can also save them stacked.
ExpertMixer add_experts(ParameterTable& table, const std::string& prefix, const ExpertSizes& sizes,
                        const HasTensor& has_tensor) {
  ExpertMixer mixer = add_router(table, prefix + "gate.weight", sizes);
  if (has_tensor(prefix + "experts.gate_up_proj")) {
    add_stacked_experts(table, prefix + "experts.gate_up_proj", prefix + "experts.down_proj", sizes,
                        mixer);
    return mixer;
  }
  std::vector<StoredTensor> gate_up;
  std::vector<StoredTensor> down;
  for (int64_t expert = 0; expert < sizes.experts; ++expert) {
    const std::string name = concat(prefix, "experts.", expert, ".");
    gate_up.push_back({name + "gate_proj.weight", sizes.width});
    gate_up.push_back({name + "up_proj.weight", sizes.width});
    down.push_back({name + "down_proj.weight", sizes.hidden});
  }
  mixer.gate_up = table.add(gate_up, sizes.hidden, 2 * sizes.experts);
  mixer.down = table.add(down, sizes.width, sizes.experts);
  return mixer;
}

}  // namespace

Architecture qwen3_moe_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  const ExpertSizes sizes =
      read_expert_sizes(config, config.has("num_experts") ? "num_experts" : "num_local_experts",
                        "moe_intermediate_size", config.get_or("norm_topk_prob", false));
  const int64_t sparse_step = read_size(config, "decoder_sparse_step", 1);
  const auto dense_layers = config.get_or<std::vector<int64_t>>("mlp_only_layers", {});
  const bool bias = config.get_or("attention_bias", false);
  return transformer(
      config, {.qkv_bias = bias, .out_bias = bias, .head_norms = true},
      [&](ParameterTable& table, const std::string& prefix, int64_t layer) -> Mixer {
        if ((layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) > 0) {
          return add_mlp(table, prefix + "mlp.", config, false);
        }
        return add_experts(table, prefix + "mlp.", sizes, has_tensor);
      });
}

}  // namespace samestep
