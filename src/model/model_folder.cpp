#include "model/model_folder.h"

#include "core/files.h"
#include "core/json_fields.h"
#include "model/families/families.h"
#include "model/safetensors.h"

namespace samestep {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";

Architecture read_architecture(const JsonFields& config, const std::filesystem::path& folder) {
  using Family = Architecture (*)(const JsonFields&, const HasTensor&);
  const auto family =
      config.choose<Family>("model_type", {{"llama", llama_architecture},
                                           {"qwen2", qwen2_architecture},
                                           {"qwen3", qwen3_architecture},
                                           {"qwen3_moe", qwen3_moe_architecture},
                                           {"granitemoe", granite_moe_architecture}});
  for (const std::string& name : config.get_or<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM")) {
      config.refuse("architectures", "has ", name,
                    ", but only causal language models can be trained");
    }
  }
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "is not supported. Use the unquantised model");
  }
  std::optional<TensorFiles> files;  // Opened only for a family that asks.
  return family(config, [&](const std::string& name) {
    if (!files) files.emplace(folder, kModelStem);
    return files->find(name) != nullptr;
  });
}

void add_stop_ids(const JsonFields& config, Tokens& ids) {
  const std::string key = "eos_token_id";
  if (!config.has(key)) return;
  const Tokens more =
      config.raw(key).is_array() ? config.get<Tokens>(key) : Tokens{config.get<Token>(key)};
  ids.insert(ids.end(), more.begin(), more.end());
}

}  // namespace

ModelFolder::ModelFolder(std::filesystem::path path, const std::string& config_overrides)
    : path_(std::move(path)) {
  nlohmann::json config = read_json(path_ / kConfig);
  const nlohmann::json overrides = parse_json(config_overrides, "policy.hf_config_overrides");
  std::string source = path_ / kConfig;
  if (config.is_object() && !overrides.empty()) {
    config.update(overrides, /*merge_objects=*/true);
    source += " with policy.hf_config_overrides";
  }
  const JsonFields fields(config, source);
  architecture_ = std::make_shared<Architecture>(read_architecture(fields, path_));
  add_stop_ids(fields, stop_ids_);
  config_ = config.dump();

  if (std::filesystem::exists(path_ / kGenerationConfig)) {
    const nlohmann::json generation = read_json(path_ / kGenerationConfig);
    add_stop_ids(JsonFields(generation, path_ / kGenerationConfig), stop_ids_);
    generation_config_ = generation.dump(2);
  }
}

void ModelFolder::write_configs(const std::filesystem::path& folder, Precision precision) const {
  nlohmann::json config = nlohmann::json::parse(config_);
  // transformers 5 reads the first key, and 4 and its dependants the second.
  config["dtype"] = config["torch_dtype"] =
      precision == Precision::kBfloat16 ? "bfloat16" : "float32";
  write_file(folder / kConfig, config.dump(2) + "\n");
  if (!generation_config_.empty())
    write_file(folder / kGenerationConfig, generation_config_ + "\n");
}

}  // namespace samestep
