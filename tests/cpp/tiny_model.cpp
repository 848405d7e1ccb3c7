#include "tiny_model.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "dice.h"
#include "model/files/model_folder.h"
#include "model/files/parameter_writer.h"
#include "ops/backends.h"
#include "rollout/sampler.h"
#include "temp_folder.h"

namespace samestep {

namespace {

nlohmann::json shared_settings(const std::string& family) {
  return {{"model_type", family},
          {"vocab_size", kTinyVocab},
          {"hidden_size", 54},
          {"intermediate_size", 139},
          {"num_hidden_layers", 2},
          {"num_attention_heads", 6},
          {"num_key_value_heads", 2},
          {"head_dim", family == "qwen3" ? 40 : 10},
          {"tie_word_embeddings", family != "qwen3"},
          {"num_local_experts", 6},
          {"num_experts_per_tok", 3},
          {"moe_intermediate_size", 41},
          {"hybrid_override_pattern", "ME*M-E"},
          {"mamba_num_heads", 6},
          {"mamba_head_dim", 7},
          {"n_groups", 2},
          {"ssm_state_size", 21},
          {"n_routed_experts", 6},
          {"moe_latent_size", 35},
          {"moe_shared_expert_intermediate_size", 23},
          {"routed_scaling_factor", 2.5}};
}

nlohmann::json tiny_config(const std::string& family) {
  nlohmann::json settings = shared_settings(family);
  if (family == "granitemoe")
    settings.update({{"residual_multiplier", 0.7}, {"attention_multiplier", 0.3}});
  if (family == "mistral") settings["sliding_window"] = 7;
  if (family == "olmo3" || family == "gemma3") {
    settings.update({{"sliding_window", family == "olmo3" ? 33 : 2},
                     {"layer_types", {"sliding_attention", "full_attention"}}});
  }
  if (family == "gemma4" || family == "gpt_oss")
    settings.update({{"sliding_window", 9}, {"rope_parameters", {{"rope_type", "default"}}}});
  if (family == "gemma4") {
    settings.update(R"({"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 34,
      "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
      "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 604, "num_experts": 6,
      "enable_moe_block": true, "top_k_experts": 3, "final_logit_softcapping": 5})"_json);
  }
  if (family == "deepseek_v3") {
    settings.update(R"({"num_key_value_heads": 6, "q_lora_rank": 21, "kv_lora_rank": 37,
      "qk_nope_head_dim": 13, "v_head_dim": 19, "qk_rope_head_dim": 6, "n_group": 3,
      "topk_group": 2, "first_k_dense_replace": 1, "head_dim": 6})"_json);
  }
  if (family == "qwen3_5") {
    settings.update({{"full_attention_interval", 2},
                     {"partial_rotary_factor", 0.4},
                     {"linear_num_key_heads", 2},
                     {"linear_num_value_heads", 4},
                     {"linear_key_head_dim", 11},
                     {"linear_value_head_dim", 67}});
  }
  return settings;
}

}  // namespace

void write_tiny_model(const std::filesystem::path& folder, const std::string& family) {
  write_file(folder / "config.json", tiny_config(family).dump());
  write_tensor_files(folder, kModelStem, {}, nullptr);  // Families may look for a layout.
  const auto architecture = ModelFolder(folder).architecture();
  Dice dice(0);
  std::vector<Tensor> weights;
  for (const Parameter& parameter : architecture->table.parameters) {
    const Tensor& values = weights.emplace_back(at::empty(parameter.shape(), at::kFloat));
    for (float& value : std::span(values.data_ptr<float>(), values.numel())) {
      value = static_cast<float>(parameter.is_vector() ? dice.uniform(0.5, 1.5) - parameter.offset
                                                       : dice.uniform(-0.3, 0.3));
    }
  }
  ParameterWriter(architecture->table, {}, placements_of(*architecture, {}, 1))
      .write(folder, kModelStem, Precision::kFloat32, [&](ParameterId id) { return weights[id]; });
}

TinyModel::TinyModel(const std::string& family, const std::string& backend, Precision precision,
                     const OptimizerConfig& config) {
  const TempFolder folder;
  write_tiny_model(folder.path(), family);
  const auto architecture = ModelFolder(folder.path()).architecture();
  model = std::make_unique<Model>(architecture, named_backend(backend, precision));
  optimizer = std::make_unique<Optimizer>(*model, config);
  optimizer->load_pretrained(folder.path());
  optimizer->refit();
}

BatchTotals TinyModel::accumulate(std::span<const SampleRef> samples, const TrainerConfig& config,
                                  const GrpoConfig& grpo) const {
  const auto objective = make_grpo(grpo);
  const Trainer trainer(*model, config, objective.get(), optimizer.get());
  return accumulate_gradient(TrainerGroup::alone(trainer), samples, config, *objective,
                             ignore_progress);
}

Tensor TinyModel::take_gradient() {
  std::vector<Tensor> parts;
  for (ParameterId id = 0; id < model->architecture().table.parameters.size(); ++id) {
    const Tensor& gradient = model->weight(id).gradient;
    if (!gradient.defined()) continue;
    parts.push_back(gradient.flatten().clone());
    gradient.zero_();
  }
  return at::cat(parts);
}

std::vector<Group> sample_all(const Model& model, const std::vector<Request>& requests,
                              const SamplerLimits& limits, int64_t* preemptions,
                              bool record_routes) {
  Sampler sampler(model, limits, {record_routes});
  std::vector<Group> groups;
  for (const Request& request : requests) {
    groups.push_back({request.id, request.prompt, std::vector<Sample>(request.keys.size())});
    sampler.submit(request);
  }
  while (!sampler.idle()) {
    for (auto& [id, index, sample, prompt_routes, is_last] : sampler.step()) {
      groups[id].samples[index] = std::move(sample);
      groups[id].prompt_routes = std::move(prompt_routes);
    }
  }
  if (preemptions != nullptr) *preemptions += sampler.counts().preemptions;
  return groups;
}

}  // namespace samestep
