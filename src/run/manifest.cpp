#include "run/manifest.h"

#include <iomanip>
#include <nlohmann/json.hpp>
#include <string>

#include "core/error.h"
#include "core/files.h"

namespace samestep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// As text, because many JSON readers round integers above 2^53.
std::string checksum_text(const fs::path& path) {
  return concat(std::hex, std::setfill('0'), std::setw(16), file_checksum(path));
}

void check_file(const fs::path& path, const json& expected) {
  if (!expected.contains("bytes") || !expected.contains("xxh64")) {
    throw InputError("the manifest does not describe ", path.string());
  }
  if (const int64_t size = FileReader(path).size(); expected["bytes"] != size) {
    throw InputError(path.string(), " has ", size, " bytes instead of ", expected["bytes"]);
  }
  if (expected["xxh64"] != checksum_text(path)) {
    throw InputError(path.string(), " does not match its checksum");
  }
}

}  // namespace

json make_manifest(const fs::path& folder) {
  json manifest = json::object();
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    manifest[entry.path().lexically_relative(folder).string()] = {
        {"bytes", entry.file_size()}, {"xxh64", checksum_text(entry.path())}};
  }
  return manifest;
}

void check_manifest(const fs::path& folder, const json& manifest) {
  if (!manifest.is_object()) throw InputError("the manifest is missing");
  for (const auto& [name, expected] : manifest.items()) check_file(folder / name, expected);
}

}  // namespace samestep
