#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace samestep {

// Gives each file's checksum. A run shares this work out over its ranks.
using Checksummer = std::function<std::vector<uint64_t>(const std::vector<std::string>& paths)>;

std::vector<uint64_t> checksums_of(const std::vector<std::string>& paths);

// The size and checksum of every file under a folder, by relative path.
nlohmann::json make_manifest(const std::filesystem::path& folder, const Checksummer& checksummer);

// Throws an InputError that names a listed file that is missing or changed. Files that were added
// later do no harm, and are not looked at.
void check_manifest(const std::filesystem::path& folder, const nlohmann::json& manifest,
                    const Checksummer& checksummer);

}  // namespace samestep
