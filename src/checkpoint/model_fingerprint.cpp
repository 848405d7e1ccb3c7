#include "checkpoint/model_fingerprint.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "core/xxh64.h"
#include "model/files/config_json.h"
#include "model/files/peft_adapter.h"
#include "model/files/peft_config.h"

namespace samestep {
namespace {

constexpr int64_t kPieceBytes = 1 << 16;

uint64_t digest_of(const std::string& text) { return xxh64(std::as_bytes(std::span(text))); }

uint64_t digest_of_config(const ModelSource& source) {
  nlohmann::json config =
      read_config_json(source.additions.config.value_or(source.folder / "config.json"));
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

// Where its base model lies has no bearing on it.
std::string digest_of_adapter(const ModelSource& source, int64_t most_bytes) {
  if (!source.additions.adapter) return "";
  nlohmann::json settings = read_json(*source.additions.adapter / kPeftConfig);
  for (const char* provenance : {"base_model_name_or_path", "revision", "peft_version"})
    settings.erase(provenance);
  return concat(std::hex, digest_of(settings.dump()), '-',
                digest_of_weights({*source.additions.adapter, kPeftStem}, most_bytes));
}

}  // namespace

ModelFingerprint::ModelFingerprint(const ModelSource& source, ModelRole role, int64_t most_bytes)
    : role_(role),
      config_(concat(std::hex, digest_of_config(source))),
      weights_(concat(std::hex, digest_of_weights({source.folder, kModelStem}, most_bytes))),
      adapter_(digest_of_adapter(source, most_bytes)) {}

void ModelFingerprint::record_in(nlohmann::json& info) const {
  info[role_.record] = {{"config", config_}, {"weights", weights_}};
  if (!adapter_.empty()) info[role_.record]["adapter"] = adapter_;
}

std::vector<std::string> ModelFingerprint::describe_changes(const nlohmann::json& info) const {
  const auto saved = info.find(role_.record);
  if (saved == info.end()) return {};
  const auto differs = [&](const char* part, const std::string& now) {
    return !saved->contains(part) || saved->at(part) != now;
  };
  std::vector<std::string> changes;
  const auto add = [&](const char* change) {
    changes.push_back(concat(role_.recipe_key, ": ", change));
  };
  if (differs("config", config_)) add("its config.json differs");
  if (differs("weights", weights_)) add("its weights are not those that this run began from");
  if (saved->contains("adapter") ? differs("adapter", adapter_) : !adapter_.empty())
    add("its adapter is not the one that this run began from");
  return changes;
}

}  // namespace samestep
