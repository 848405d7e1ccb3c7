#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace samestep {

// The size and checksum of every file under a folder, by relative path.
nlohmann::json make_manifest(const std::filesystem::path& folder);

// Throws an InputError that names the first listed file to be missing or changed. Files that were
// added later do no harm, and are not looked at.
void check_manifest(const std::filesystem::path& folder, const nlohmann::json& manifest);

}  // namespace samestep
