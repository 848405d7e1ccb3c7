#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

// JSON as Python writes it, where Infinity, -Infinity and NaN may stand as bare words. Some
// configs have them. They are held as marked strings, and written back as they came.
namespace samestep {

nlohmann::json read_config_json(const std::filesystem::path& path);
std::string dump_config_json(const nlohmann::json& config);

// Reads a number, such a word, or transformers 5's {"__float__": word}.
std::optional<double> as_float(const nlohmann::json& value);

}  // namespace samestep
