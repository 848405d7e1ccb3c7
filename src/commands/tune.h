#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/types.h"
#include "core/weight_format.h"

namespace samestep {

// The flags of `samestep tune`.
struct TuneOptions {
  std::filesystem::path model_folder;  // Only its config.json is read.
  int64_t tp_size = 1;
  bool enable_expert_parallel = false;
  std::optional<WeightFormat> dtype;  // Unset: the model's.
  std::vector<int64_t> batch_sizes;   // Empty: vLLM's eighteen.
  std::optional<std::filesystem::path> save_dir;
  double time_budget = 0;  // Seconds.
  int64_t seed = 0;
  std::string device = "cpu";  // As torch names it.
};

// Tunes the experts' tiles for this machine, and saves them. `say` gets the report, line by line,
// and the heartbeat counts milliseconds of the budget.
void tune(const TuneOptions& options, const Notify& say, const Heartbeat& heartbeat);

}  // namespace samestep
