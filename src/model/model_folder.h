#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "core/precision.h"
#include "core/types.h"
#include "model/architecture.h"
#include "model/lora_config.h"

namespace samestep {

// From config.json alone, and so with each family's published tensor layout.
Architecture architecture_without_weights(const std::filesystem::path& folder);

// The configuration files of a Hugging Face folder. Opening it reads no weights.
class ModelFolder {
 public:
  // `config_overrides` is a JSON object that is merged over config.json.
  explicit ModelFolder(std::filesystem::path path, const std::string& config_overrides = "{}",
                       const std::optional<LoraConfig>& lora = {});

  const std::filesystem::path& path() const { return path_; }
  const std::shared_ptr<const Architecture>& architecture() const { return architecture_; }
  // Every end-of-sequence id in config.json and generation_config.json, after the `others`.
  Tokens stop_ids(Tokens others) const {
    others.insert(others.end(), stop_ids_.begin(), stop_ids_.end());
    return others;
  }

  // Writes those files for an export whose weights have this precision.
  void write_configs(const std::filesystem::path& folder, Precision precision) const;

 private:
  std::filesystem::path path_;
  std::string config_;
  std::string generation_config_;
  std::shared_ptr<const Architecture> architecture_;
  Tokens stop_ids_;
};

}  // namespace samestep
