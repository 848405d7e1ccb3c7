#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "checkpoint/manifest.h"
#include "core/files.h"
#include "core/types.h"

namespace samestep {

constexpr const char* kInfoFile = "training_info.json";

struct Checkpoint {
  int64_t step = 0;
  std::filesystem::path path;
  nlohmann::json info;  // Its training_info.json.
};

// Which checkpoints stay, besides the latest.
struct Retention {
  // A key of info["metrics"]. Without one, newer is better.
  std::optional<std::string> metric_name;
  bool higher_is_better = true;
  std::optional<int64_t> keep_top_k;  // Without it, all stay.
  int64_t ranked_from = 0;            // Earlier steps were scored differently, and all stay.

  // The latest stays even if it is not among the best, and the next is written before pruning.
  std::optional<int64_t> most_on_disk() const {
    if (!keep_top_k) return std::nullopt;
    return std::max<int64_t>(*keep_top_k + (metric_name ? 1 : 0), 1) + 1;
  }
};

// The step_N folders of one run, whatever they hold. A save is: stage, write files, seal, publish,
// prune. If the process dies at any moment, every step_N is still whole.
class CheckpointFolder {
 public:
  // Creates the folder and locks it for this object's life. Throws an InputError if it cannot be
  // written, or if another run holds it.
  explicit CheckpointFolder(std::filesystem::path path, Checksummer checksummer = checksums_of);

  const std::filesystem::path& path() const { return path_; }

  // The newest checkpoint whose files match its manifest, or nothing if there are no checkpoints.
  // Each damaged one that it passes over is named through `notify`. Throws an InputError if all are
  // damaged, or if it meets one of another tool or a later format. Changes nothing on disk.
  std::optional<Checkpoint> newest_whole(const Notify& notify) const;

  // An empty tmp_step_N to write into. Clears what an interrupted save or prune left behind.
  std::filesystem::path stage(int64_t step);
  // Writes training_info.json (`info`, the format version and a manifest), and syncs everything.
  void seal(int64_t step, nlohmann::json info);
  // Renames the sealed folder to step_N and returns that. Any checkpoint of this step or a later
  // one was passed over on resume, so it is set aside as damaged_step_N.
  std::filesystem::path publish(int64_t step);
  // Atomically merges `changes` into a published checkpoint's info.
  void amend(int64_t step, const nlohmann::json& changes);
  // Removes a staged folder, if it can. Safe to call while handling an error.
  void discard(int64_t step);

  // Whether a checkpoint with this value of the metric would be among the best that are kept.
  bool would_rank(double value, const Retention& retention) const;
  // Whether any checkpoint has a value of this metric.
  bool has_metric(const std::string& name) const;
  void prune(const Retention& retention);

  // Moves every checkpoint into a new earlier_N folder, and returns that, if there are any.
  std::optional<std::filesystem::path> set_all_aside();

 private:
  std::filesystem::path path_;
  Checksummer checksummer_;
  Descriptor lock_;
};

}  // namespace samestep
