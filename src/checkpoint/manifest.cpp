#include "checkpoint/manifest.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <string>

#include "core/error.h"
#include "core/files.h"
#include "core/xxh64.h"

namespace samestep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// As text, because many JSON readers round integers above 2^53.
std::string as_text(uint64_t checksum) {
  return concat(std::hex, std::setfill('0'), std::setw(16), checksum);
}

void check_size(const fs::path& path, const json& expected) {
  if (!expected.contains("bytes") || !expected.contains("xxh64")) {
    throw InputError("the manifest does not describe ", path.string());
  }
  if (const int64_t size = FileReader(path).size(); expected["bytes"] != size) {
    throw InputError(path.string(), " has ", size, " bytes instead of ", expected["bytes"]);
  }
}

}  // namespace

std::vector<uint64_t> checksums_of(const std::vector<std::string>& paths) {
  std::vector<uint64_t> sums(paths.size());
  std::ranges::transform(paths, sums.begin(), file_checksum);
  return sums;
}

json make_manifest(const fs::path& folder, const Checksummer& checksummer) {
  std::vector<std::string> paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) paths.push_back(entry.path());
  }
  const std::vector<uint64_t> sums = checksummer(paths);
  json manifest = json::object();
  for (size_t i = 0; i < paths.size(); ++i) {
    manifest[fs::path(paths[i]).lexically_relative(folder).string()] = {
        {"bytes", fs::file_size(paths[i])}, {"xxh64", as_text(sums[i])}};
  }
  return manifest;
}

void check_manifest(const fs::path& folder, const json& manifest, const Checksummer& checksummer) {
  if (!manifest.is_object()) throw InputError("the manifest is missing");
  std::vector<std::string> paths;
  for (const auto& [name, expected] : manifest.items())
    check_size(paths.emplace_back(folder / name), expected);
  const std::vector<uint64_t> sums = checksummer(paths);
  size_t index = 0;
  for (const json& expected : manifest) {
    if (expected["xxh64"] != as_text(sums[index]))
      throw InputError(paths[index], " does not match its checksum");
    ++index;
  }
}

}  // namespace samestep
