#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

// Reading, overriding and writing a model's config.json.
namespace samestep {

// JSON as Python writes it, where Infinity, -Infinity and NaN may stand as bare words. Some
// configs have them. They are held as marked strings, and written back as they came.
nlohmann::json read_config_json(const std::filesystem::path& path);
std::string dump_config_json(const nlohmann::json& config);

// Reads a number, such a word, or transformers 5's {"__float__": word}.
std::optional<double> as_float(const nlohmann::json& value);

// A multimodal model's config keeps the language model's settings under this key.
constexpr const char* kTextConfig = "text_config";
// That section, or the whole config if there is none.
nlohmann::json& text_config_of(nlohmann::json& config);

constexpr const char* kOverridesKey = "policy.hf_config_overrides";

// Merges a recipe's overrides into a config, so that no other spelling of a setting outranks them.
// One that would have no effect is refused. `settings` are the family's, as in Family.
void apply_overrides(nlohmann::json& config, const std::string& source, nlohmann::json overrides,
                     const std::string& settings);

// Refuses to pass one family off as another, unless the two are known to compute the same.
void check_forced_model_type(const nlohmann::json& config, const nlohmann::json& overrides);

}  // namespace samestep
