#pragma once

#include <filesystem>
#include <optional>

#include "ops/tuning/look_up.h"

namespace samestep {

// Saves a tuned config where the loader will find it.
class ConfigWriter {
 public:
  // The folder is by default the first that a look-up tries. If it cannot be written to, this
  // throws an InputError, so that no tuning is lost.
  ConfigWriter(ConfigName name, const std::optional<std::filesystem::path>& folder);

  // Other batch sizes keep what the folder's earlier file, or else a bundled one, gave them, and
  // failing that take their fallbacks. The loader then reads the result back.
  void save(TileTable table, const TileTable& fallbacks, const Notify& say) const;

 private:
  std::filesystem::path draft() const;

  ConfigName name_;
  std::filesystem::path folder_;
};

}  // namespace samestep
