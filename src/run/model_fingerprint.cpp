#include "run/model_fingerprint.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "core/xxh64.h"
#include "model/config_json.h"
#include "model/safetensors.h"

namespace samestep {
namespace {

constexpr const char* kKey = "model_fingerprint";
constexpr int64_t kPieceBytes = 1 << 16;

uint64_t digest_of(const std::string& text) { return xxh64(std::as_bytes(std::span(text))); }

uint64_t digest_of_config(const std::filesystem::path& folder) {
  nlohmann::json config = read_config_json(folder / "config.json");
  for (const char* provenance : {"transformers_version", "_name_or_path"}) config.erase(provenance);
  return digest_of(config.dump());
}

uint64_t digest_of_weights(const TensorFiles& files, int64_t most_bytes) {
  const std::vector<std::string> names = files.names();
  int64_t all_bytes = 0;
  for (const std::string& name : names) all_bytes += files.find(name)->byte_size();
  const int64_t stride = kPieceBytes * ceil_div(all_bytes, most_bytes);

  std::vector<uint64_t> digests;
  std::vector<std::byte> piece;
  for (const std::string& name : names) {
    const int64_t bytes = files.find(name)->byte_size();
    digests.push_back(digest_of(name));
    for (int64_t first = 0; first < bytes; first += stride) {
      piece.resize(std::min(kPieceBytes, bytes - first));
      files.read(name, first, piece);
      digests.push_back(xxh64(piece));
    }
  }
  return xxh64(std::as_bytes(std::span(digests)));
}

}  // namespace

ModelFingerprint::ModelFingerprint(const std::filesystem::path& folder, int64_t most_bytes)
    : config_(concat(std::hex, digest_of_config(folder))),
      weights_(concat(std::hex, digest_of_weights({folder, kModelStem}, most_bytes))) {}

void ModelFingerprint::record_in(nlohmann::json& info) const {
  info[kKey] = {{"config", config_}, {"weights", weights_}};
}

std::string ModelFingerprint::describe_changes(const nlohmann::json& info) const {
  const auto saved = info.find(kKey);
  if (saved == info.end()) return "";
  const auto differs = [&](const char* part, const std::string& now) {
    return !saved->contains(part) || saved->at(part) != now;
  };
  std::string changes;
  if (differs("config", config_)) changes += "\n  policy.model_name: its config.json differs";
  if (differs("weights", weights_)) {
    changes += "\n  policy.model_name: its weights are not those that this run began from";
  }
  return changes;
}

}  // namespace samestep
