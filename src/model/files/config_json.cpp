#include "model/files/config_json.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/files.h"
#include "core/json_fields.h"
#include "model/families/rope_config.h"

namespace samestep {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 3> kWords{"Infinity", "-Infinity", "NaN"};
constexpr std::string_view kMark = "__bare__";

std::string marked(std::string_view word) { return concat('"', kMark, word, '"'); }

std::string mark_words(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kWords, [&](auto each) { return text.starts_with(each); });
    const bool bare = !in_string && word != kWords.end();
    const size_t size =
        bare ? word->size() : std::min<size_t>(text[0] == '\\' ? 2 : 1, text.size());
    result += bare ? marked(*word) : std::string(text.substr(0, size));
    in_string = in_string != (text[0] == '"');
    text.remove_prefix(size);
  }
  return result;
}

constexpr const char* kCommonSettings = "model_type architectures quantization_config eos_token_id";
// They change no logprob, and go to the export as they are given.
constexpr const char* kPassedOn =
    "bos_token_id pad_token_id use_cache initializer_range output_router_logits pretraining_tp "
    "attn_implementation _attn_implementation dtype torch_dtype auto_map";

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

// Empty if it is none of the settings.
std::vector<std::string> spellings_of(const std::string& key, const std::string& settings) {
  for (const std::string& setting : split(settings, ' ')) {
    std::vector<std::string> spellings = split(setting, '|');
    if (std::ranges::count(spellings, key) > 0) return spellings;
  }
  return {};
}

void override_settings(json& config, const std::string& source, json overrides,
                       const std::string& settings) {
  if (has_local_rope(settings)) {
    flatten_rope(config, source);
    flatten_rope(overrides, kOverridesKey);
  }
  const JsonFields fields(overrides, kOverridesKey);
  const std::string known = concat(settings, ' ', kCommonSettings, ' ', kPassedOn);
  for (const auto& [key, value] : overrides.items()) {
    const std::vector<std::string> spellings = spellings_of(key, known);
    const bool changes = !value.is_null() && value != config.value(key, json());
    if (spellings.empty() && (changes || !config.contains(key))) {
      fields.refuse(key, "is not a setting that this model_type implements. Check the spelling. ",
                    "It has: ", settings);
    }
    for (const std::string& other : spellings) {
      if (other == key) continue;
      if (fields.has(other) && fields.has(key) && fields.raw(other) != value)
        fields.refuse(key, "and ", other, " are one setting, and differ. Give only one");
      config.erase(other);
    }
  }
  override_rope(config, source, overrides);
  config.update(overrides, /*merge_objects=*/true);
}

}  // namespace

nlohmann::json read_config_json(const std::filesystem::path& path) {
  return parse_json(mark_words(read_file(path)), path);
}

std::string dump_config_json(const nlohmann::json& config) {
  std::string text = config.dump(2) + "\n";
  for (const std::string_view word : kWords) {
    const std::string from = marked(word);
    for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
      text.replace(at, from.size(), word);
    }
  }
  return text;
}

std::optional<double> as_float(const nlohmann::json& value) {
  if (value.is_number()) return value.get<double>();
  for (const std::string_view word : kWords) {
    if (value == concat(kMark, word) || value == nlohmann::json{{"__float__", word}}) {
      return std::strtod(std::string(word).c_str(), nullptr);
    }
  }
  return std::nullopt;
}

json& text_config_of(json& config) {
  const auto found = config.find(kTextConfig);
  return found != config.end() && found->is_object() ? *found : config;
}

// A setting of a multimodal model's text may be given in its section, or beside it.
void apply_overrides(json& config, const std::string& source, json overrides,
                     const std::string& settings) {
  json& text = text_config_of(config);
  if (&text == &config) return override_settings(config, source, std::move(overrides), settings);
  for (const char* key : {"model_type", "architectures", "quantization_config"}) {
    if (overrides.contains(key)) config[key] = overrides[key];
    overrides.erase(key);
  }
  if (json& nested = text_config_of(overrides); &nested != &overrides) {
    const json own = std::move(nested);
    overrides.erase(kTextConfig);
    overrides.update(own, /*merge_objects=*/true);
  }
  if (const char* key = "tie_word_embeddings"; overrides.contains(key))
    config[key] = overrides[key];
  override_settings(text, source, std::move(overrides), settings);
}

// Families differ in their code too. Gemma has Llama's tensors, and other norms.
void check_forced_model_type(const json& config, const json& overrides) {
  const json own = config.value("model_type", json());
  const json forced = overrides.value("model_type", own);
  if (own.is_null() || forced == own || (own == "mistral" && forced == "llama")) return;
  throw InputError(kOverridesKey, ": model_type cannot turn ", own.dump(), " into ", forced.dump(),
                   ", which may compute another function from the same weights. If the two are ",
                   "the same, change model_type in a copy of the model's config.json");
}

}  // namespace samestep
