#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/precision.h"
#include "core/types.h"
#include "model/architecture.h"
#include "model/files/model_source.h"
#include "model/lora_targets.h"

namespace samestep {

// From config.json alone, and so with each family's published tensor layout.
Architecture architecture_without_weights(const std::filesystem::path& folder);

// How to load a model that has an adapter, or comes from a checkpoint.
enum class Loading : uint8_t {
  kAsSampled,  // An adapter stays apart, and a checkpoint gives the weights that it computed with.
  kMerged,     // For FP32 masters: an adapter is added in, and a checkpoint gives its own masters.
};

// The configuration of a named model. Opening it reads no weights.
class ModelFolder {
 public:
  // `config_overrides` is a JSON object that is merged over config.json. With `lora`, the model's
  // own adapter is trained, or else a new one.
  explicit ModelFolder(ModelSource source, const std::string& config_overrides = "{}",
                       const std::optional<LoraConfig>& lora = {},
                       Loading loading = Loading::kAsSampled);

  // The plain Hugging Face folder, which lacks any adapter.
  const std::filesystem::path& path() const { return source_.folder; }
  // What to load the architecture from.
  const ModelSource& source() const { return source_; }
  const std::shared_ptr<const Architecture>& architecture() const { return architecture_; }
  const std::vector<AdapterShape>& named_adapters() const { return named_adapters_; }
  // Every end-of-sequence id in config.json and generation_config.json, after the `others`.
  Tokens stop_ids(Tokens others) const {
    others.insert(others.end(), stop_ids_.begin(), stop_ids_.end());
    return others;
  }

  // Writes those files for weights of this precision. Generation also stops at `more_stop_ids`.
  void write_configs(const std::filesystem::path& folder, Precision precision,
                     const Tokens& more_stop_ids) const;
  // The same beside an adapter, where a config.json would make transformers look for weights.
  void write_adapter_configs(const std::filesystem::path& folder,
                             const Tokens& more_stop_ids) const;

 private:
  void write_generation_config(const std::filesystem::path& folder,
                               const Tokens& more_stop_ids) const;

  ModelSource source_;
  std::string config_;
  bool config_is_changed_ = false;  // From the plain folder's.
  std::string generation_config_;
  std::shared_ptr<const Architecture> architecture_;
  std::vector<AdapterShape> named_adapters_;
  Tokens stop_ids_;
};

}  // namespace samestep
