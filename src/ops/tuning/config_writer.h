#pragma once

#include <filesystem>
#include <optional>

#include "ops/tuning/look_up.h"

namespace samestep {

// Saves a tuned config where the loader will find it.
class ConfigWriter {
 public:
  // The default folder is the first that a look-up tries. If it cannot be written to, this throws
  // an InputError now, before any time is spent on tuning.
  ConfigWriter(ConfigName name, const std::optional<std::filesystem::path>& folder);

  // Batch sizes that `table` lacks come from the folder's earlier file or a bundled one, or else
  // from `fallbacks`. The saved file is then read back as a check.
  void save(TileTable table, const TileTable& fallbacks, const Notify& say) const;

 private:
  std::filesystem::path draft() const;

  ConfigName name_;
  std::filesystem::path folder_;
};

}  // namespace samestep
