#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/model_fingerprint.h"
#include "checkpoint/provenance.h"
#include "config/run_config.h"
#include "model/files/model_folder.h"
#include "train/prompt_ledger.h"

namespace samestep {

// What saving and resuming need from the trainer's ranks and from the edge.
struct CheckpointHooks {
  // Every rank loads or saves its part of the weights and optimizer state in this folder. With 0
  // updates there are no moments.
  using OnRanks = std::function<void(const std::filesystem::path& folder, int64_t updates)>;

  int64_t ranks = 1;
  OnRanks load;
  OnRanks save;
  Checksummer checksums;  // Rank r reads files r, r + ranks, and so on.
  std::function<void(const std::filesystem::path&)> save_tokenizer;  // May be empty.
  Provenance* provenance = nullptr;
  Notify notify;
};

// Where a run stands between two steps. Randomness and schedules follow from the step.
struct RunState {
  int64_t step = 0;
  DataCursor data;
  int64_t consumed_samples = 0;  // Prompts, as NeMo RL counts them.
  int64_t total_valid_tokens = 0;
  Metrics metrics;      // Of that step.
  std::string log_dir;  // The edge's folder for this run.
};

bool has_validation(const Metrics& metrics);

// Saves checkpoints, and decides whether a run may resume from one.
class CheckpointManager {
 public:
  CheckpointManager(const std::filesystem::path& directory, const RunConfig& config,
                    const ModelFolder& model, CheckpointHooks hooks);

  // Has every rank load the newest whole checkpoint, if there is one. Changes nothing on disk.
  std::optional<RunState> resume(const DataOrder& order);
  // Call it once all inputs are checked. A fresh run sets the earlier run's checkpoints aside.
  void begin();

  // Whether the step is due by its number, or has validated among the best so far.
  bool wants(const RunState& state);

  // A save has two halves, so that the step can be logged between them.
  void write(const RunState& state, int64_t updates);
  void publish(int64_t step);
  // Records metrics that came after the step was saved, if it was.
  void amend_metrics(const RunState& state);

  // The newest, saved or resumed from.
  int64_t latest_step() const { return latest_step_; }
  const std::optional<std::filesystem::path>& latest_path() const { return latest_path_; }

 private:
  void check_that_ranks_share_folder();
  void refuse_changes(const Checkpoint& saved, const std::vector<std::string>& changes) const;
  void write_files(const std::filesystem::path& staged, int64_t updates) const;
  void warn_if_metric_is_missing(const Metrics& metrics);
  Retention retention() const;

  CheckpointFolder folder_;
  const RunConfig& config_;
  const ModelFolder& model_;
  const std::vector<ModelFingerprint> fingerprints_;
  const CheckpointHooks hooks_;
  bool has_warned_ = false;
  int64_t ranked_from_ = 0;
  int64_t latest_step_ = 0;
  std::optional<std::filesystem::path> latest_path_;
};

}  // namespace samestep
