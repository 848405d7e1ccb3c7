#include "model/model_folder.h"

#include <utility>

#include "core/files.h"
#include "core/json_fields.h"
#include "model/config_json.h"
#include "model/families/families.h"
#include "model/lora_targets.h"
#include "model/safetensors.h"

namespace samestep {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";

WeightFormat read_quantisation(const JsonFields& config) {
  using Sizes = std::vector<int64_t>;
  const bool mx = config.choose<bool>("quant_method", {{"fp8", false}, {"mxfp8", true}});
  if (config.has("fmt")) config.choose<bool>("fmt", {{"e4m3", true}});
  if (config.has("activation_scheme"))
    config.choose<bool>("activation_scheme", {{"dynamic", true}});
  const auto block = config.get_or("weight_block_size", mx ? Sizes{1, 32} : Sizes{});
  for (const WeightFormat format : {WeightFormat::kBlockFp8, WeightFormat::kMxFp8}) {
    if (block == Sizes{scale_block(format).outputs, scale_block(format).inputs}) return format;
  }
  config.refuse("weight_block_size", "must be [128, 128], or [1, 32] for MXFP8. For any other ",
                "form of FP8, use the unquantised model");
}

Architecture read_architecture(const JsonFields& config, const HasTensor& has_tensor) {
  using Family = Architecture (*)(const JsonFields&, const HasTensor&);
  const auto family =
      config.choose<Family>("model_type", {{"llama", llama_architecture},
                                           {"qwen2", qwen2_architecture},
                                           {"qwen3", qwen3_architecture},
                                           {"qwen3_moe", qwen3_moe_architecture},
                                           {"granitemoe", granite_moe_architecture},
                                           {"nemotron_h", nemotron_h_architecture}});
  for (const std::string& name : config.get_or<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM")) {
      config.refuse("architectures", "has ", name,
                    ", but only causal language models can be trained");
    }
  }
  std::optional<WeightFormat> quantisation;
  if (const std::string key = "quantization_config"; config.has(key)) {
    quantisation = read_quantisation(config.section(key));
  }
  Architecture model = family(config, has_tensor);
  model.table.quantisation = quantisation;
  return model;
}

void add_stop_ids(const JsonFields& config, Tokens& ids) {
  const std::string key = "eos_token_id";
  if (!config.has(key)) return;
  const Tokens more =
      config.raw(key).is_array() ? config.get<Tokens>(key) : Tokens{config.get<Token>(key)};
  ids.insert(ids.end(), more.begin(), more.end());
}

}  // namespace

Architecture architecture_without_weights(const std::filesystem::path& folder) {
  const nlohmann::json config = read_config_json(folder / kConfig);
  return read_architecture({config, folder / kConfig}, [](const std::string&) { return false; });
}

ModelFolder::ModelFolder(std::filesystem::path path, const std::string& config_overrides,
                         const std::optional<LoraConfig>& lora)
    : path_(std::move(path)) {
  nlohmann::json config = read_config_json(path_ / kConfig);
  const nlohmann::json overrides = parse_json(config_overrides, "policy.hf_config_overrides");
  std::string source = path_ / kConfig;
  if (config.is_object() && !overrides.empty()) {
    config.update(overrides, /*merge_objects=*/true);
    source += " with policy.hf_config_overrides";
  }
  const JsonFields fields(config, source);
  // Opened only for a family that asks. A folder that lacks them can be planned for, and is refused
  // when it is loaded.
  std::optional<TensorFiles> files;
  bool looked = false;
  Architecture model = read_architecture(fields, [&](const std::string& name) {
    if (!std::exchange(looked, true) && TensorFiles::are_in(path_, kModelStem)) {
      files.emplace(path_, kModelStem);
    }
    return files && files->find(name) != nullptr;
  });
  if (lora) add_adapters(model, *lora);
  architecture_ = std::make_shared<Architecture>(std::move(model));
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
  config.erase("quantization_config");  // Training widened the weights.
  config.erase("auto_map");             // It names code files, which are not exported.
  write_file(folder / kConfig, dump_config_json(config));
  if (!generation_config_.empty())
    write_file(folder / kGenerationConfig, generation_config_ + "\n");
}

}  // namespace samestep
