#include "model/files/model_folder.h"

#include <utility>

#include "core/files.h"
#include "core/json_fields.h"
#include "model/families/families.h"
#include "model/families/rope_config.h"
#include "model/files/config_json.h"
#include "model/files/peft_adapter.h"

namespace samestep {
namespace {

using nlohmann::json;

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kBaseConfig = "base_config.json";
constexpr const char* kQuantisation = "quantization_config";
constexpr const char* kTied = "tie_word_embeddings";
constexpr const char* kStopIds = "eos_token_id";

// Empty for MXFP4, which is never computed with.
std::optional<WeightFormat> read_quantisation(const JsonFields& config) {
  using Sizes = std::vector<int64_t>;
  const bool mx =
      config.choose<bool>("quant_method", {{"fp8", false}, {"mxfp8", true}, {"mxfp4", true}});
  if (config.raw("quant_method") == "mxfp4") return std::nullopt;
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

// Either level of a multimodal config may tie the head, as transformers' classes read different
// ones.
json text_settings(json config, const Family& family, const std::string& place) {
  const bool is_tied = config.value(kTied, json()) == true;
  json text = text_config_of(config);
  if (is_tied) text[kTied] = true;
  text.emplace("model_type", config["model_type"]);
  const json defaults = json::parse(family.defaults);
  text.insert(defaults.begin(), defaults.end());
  if (has_local_rope(family.settings)) flatten_rope(text, place);
  return text;
}

Architecture read_architecture(const json& whole, const std::string& place,
                               const HasTensor& has_tensor) {
  const JsonFields config(whole, place);
  const Family family = family_of(config);
  const bool is_multimodal = config.has(kTextConfig);
  for (const std::string& name : config.get_or<std::vector<std::string>>("architectures", {})) {
    if (name.ends_with("ForCausalLM")) continue;
    if (is_multimodal && name.ends_with("ForConditionalGeneration")) continue;
    config.refuse("architectures", "has ", name,
                  ", but only causal language models can be trained");
  }
  std::optional<WeightFormat> quantisation;
  if (config.has(kQuantisation)) quantisation = read_quantisation(config.section(kQuantisation));
  const json settings = text_settings(whole, family, place);
  const JsonFields text(settings, place, is_multimodal ? concat(kTextConfig, ".") : "");
  Architecture model = family.build(text, has_tensor);
  refuse_foreign_settings(text, family.settings, model.max_positions);
  model.table.quantisation = quantisation;
  model.table.has_mxfp4 = config.has(kQuantisation) && !quantisation;
  if (is_multimodal) model.module_root = "model.language_model.";
  return model;
}

// The weights are opened only for a family that asks. A folder that lacks them can be planned for,
// and is refused when it is loaded.
Architecture read_architecture(const json& config, const std::string& place,
                               const std::filesystem::path& folder) {
  std::optional<TensorFiles> files;
  bool looked = false;
  return read_architecture(config, place, [&](const std::string& name) {
    if (!std::exchange(looked, true) && TensorFiles::are_in(folder, kModelStem)) {
      files.emplace(folder, kModelStem);
    }
    return files && files->find(name) != nullptr;
  });
}

json read_config(const std::filesystem::path& path) {
  json config = read_config_json(path);
  if (!config.is_object()) throw InputError(path.string(), " is not a JSON object");
  return config;
}

// The base model's config still says how the weights are stored.
json read_trained_config(const std::filesystem::path& path, const json& plain) {
  json config = read_config(path);
  if (plain.contains(kQuantisation)) config.emplace(kQuantisation, plain[kQuantisation]);
  return config;
}

void add_new(const Tokens& more, Tokens& ids) {
  for (const Token id : more) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  }
}

Tokens stop_ids_in(const JsonFields& config) {
  if (!config.has(kStopIds)) return {};
  return config.raw(kStopIds).is_array() ? config.get<Tokens>(kStopIds)
                                         : Tokens{config.get<Token>(kStopIds)};
}

// What transformers takes from config.json when a model has no generation_config.json.
json generation_settings_in(json whole) {
  const json& config = text_config_of(whole);
  json settings = json::object();
  for (const char* key : {"bos_token_id", "pad_token_id", kStopIds}) {
    if (!config.value(key, json()).is_null()) settings[key] = config[key];
  }
  return settings;
}

}  // namespace

Architecture architecture_without_weights(const std::filesystem::path& folder) {
  const json config = read_config_json(folder / kConfig);
  return read_architecture(config, folder / kConfig, [](const std::string&) { return false; });
}

ModelFolder::ModelFolder(ModelSource source, const std::string& config_overrides,
                         const std::optional<LoraConfig>& lora, Loading loading)
    : source_(std::move(source)) {
  ModelAdditions& additions = source_.additions;
  if (loading != Loading::kMerged) additions.masters.reset();
  const json plain = read_config(path() / kConfig);
  const json own = additions.config ? read_trained_config(*additions.config, plain) : plain;
  const json overrides = parse_json(config_overrides, kOverridesKey);
  json config = own;
  std::string place = additions.config.value_or(path() / kConfig);
  if (!overrides.empty()) {
    const JsonFields given(overrides, kOverridesKey);
    const Family family = family_of(given.has("model_type") ? given : JsonFields(own, place));
    apply_overrides(config, place, overrides, family.settings);
    place += concat(" with ", kOverridesKey);
  }
  Architecture model = read_architecture(config, place, path());
  if (!overrides.empty()) check_forced_model_type(own, overrides);

  if (additions.adapter) named_adapters_ = PeftAdapter(*additions.adapter, model).shapes();
  if (lora) {
    add_trained_adapters(model, *lora, named_adapters_);
  } else if (additions.adapter && loading == Loading::kAsSampled) {
    add_adapters(model, named_adapters_, AdapterUse::kFrozen);
  }
  architecture_ = std::make_shared<Architecture>(std::move(model));
  config_ = config.dump();
  config_is_changed_ = config != plain;
  stop_ids_ = stop_ids_in({config, place});
  add_new(stop_ids_in({text_config_of(config), place}), stop_ids_);
  const std::filesystem::path published = path() / kGenerationConfig;
  for (const auto& file : {published, additions.generation_config.value_or(published)}) {
    if (!std::filesystem::exists(file)) continue;
    const json generation = read_json(file);
    add_new(stop_ids_in(JsonFields(generation, file)), stop_ids_);
    generation_config_ = generation.dump();
  }
}

void ModelFolder::write_configs(const std::filesystem::path& folder, Precision precision,
                                const Tokens& more_stop_ids) const {
  json config = json::parse(config_);
  json& text = text_config_of(config);
  // transformers 5 reads the first key of each pair, and 4 and its dependants the second.
  config["dtype"] = config["torch_dtype"] = text["dtype"] = text["torch_dtype"] =
      precision == Precision::kBfloat16 ? "bfloat16" : "float32";
  if (architecture_->head == architecture_->embedding) config[kTied] = text[kTied] = true;
  for (const auto& [key, value] : architecture_->exported_settings) text[key] = value;
  if (const std::vector<Rope>& ropes = architecture_->ropes; !ropes.empty()) {
    spell_rope_both_ways(text, ropes[0].theta,
                         ropes.size() > 1 ? std::optional(ropes[1].theta) : std::nullopt);
    if (!architecture_->has_old_rope_keys) erase_old_rope_keys(text);
  }
  config.erase(kQuantisation);  // The weights have been widened.
  config.erase("auto_map");     // It names code files, which are not exported.
  write_file(folder / kConfig, dump_config_json(config));
  // Servers do not load a multimodal model without these.
  for (const char* name :
       {"preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"}) {
    if (std::filesystem::exists(path() / name)) write_file(folder / name, read_file(path() / name));
  }
  write_generation_config(folder, more_stop_ids);
}

void ModelFolder::write_adapter_configs(const std::filesystem::path& folder,
                                        const Tokens& more_stop_ids) const {
  if (config_is_changed_) write_file(folder / kBaseConfig, dump_config_json(json::parse(config_)));
  write_generation_config(folder, more_stop_ids);
}

// transformers stops only at this file's ids, and looks in config.json only if there is no file.
void ModelFolder::write_generation_config(const std::filesystem::path& folder,
                                          const Tokens& more_stop_ids) const {
  json generation = generation_config_.empty() ? generation_settings_in(json::parse(config_))
                                               : json::parse(generation_config_);
  const Tokens declared = stop_ids_in({generation, kGenerationConfig});
  Tokens ids = declared;
  add_new(stop_ids(more_stop_ids), ids);
  if (ids != declared) {
    generation[kStopIds] = ids;
    generation.erase("_from_model_config");  // It would let config.json's ids replace these.
  } else if (generation_config_.empty()) {
    return;
  }
  write_file(folder / kGenerationConfig, generation.dump(2) + "\n");
}

}  // namespace samestep
