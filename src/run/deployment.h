#pragma once

#include <optional>
#include <vector>

#include "checkpoint/checkpoint_manager.h"
#include "run/edge.h"
#include "train/learner.h"
#include "workers/data_plane.h"
#include "workers/sampler_pool.h"
#include "workers/worker_group.h"

namespace samestep {

// The trainer and sampler ranks, as the training loop sees them. If they are different ranks, two
// threads may command them at once.
class Deployment {
 public:
  Deployment(const RunConfig& config, const ModelFolder& folder, const Edge& edge);

  const Worker& own_worker() const { return worker_; }
  WorkerGroup& trainer_workers() { return trainers_; }
  TrainerGroup trainers();
  Learner learner(int64_t step);
  CheckpointHooks checkpoint_hooks(const Edge& edge, bool has_adapters);
  Generator& sampling();
  // Null without one.
  DataPlane* data_plane() { return data_plane_ ? &*data_plane_ : nullptr; }

  // Gives the samplers the weights of this step. Nothing else may command any rank meanwhile.
  void refit(int64_t step);
  // Ranks that only sample report as of the last refit.
  std::vector<Usage> usage();

 private:
  std::vector<PassResult> run_pass(std::vector<PassCommand> by_rank);
  TrainerGroup teachers();

  std::vector<uint64_t> checksums(const std::vector<std::string>& paths);

  const RunConfig& run_config_;
  const ParallelConfig& config_;
  Worker worker_;
  WorkerGroup trainers_;
  std::optional<WorkerGroup> samplers_;  // Unset if they are colocated.
  SamplerPool pool_;
  std::optional<DataPlane> data_plane_;
  std::vector<Usage> samplers_usage_;
};

}  // namespace samestep
