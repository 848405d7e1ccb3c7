#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/manifest.h"
#include "config/run_config.h"
#include "model/files/model_folder.h"
#include "rollout/sampler.h"
#include "workers/residency.h"
#include "workers/teacher_rank.h"
#include "workers/trainer_rank.h"

namespace samestep {

// The argument or result of a command that has none.
struct Nothing {};

// The state/ and model/ of a checkpoint.
struct StateFolder {
  std::string path;     // Empty, to load the pretrained model.
  int64_t updates = 0;  // At 0 there are no moments.
};

struct SampleCommand {
  bool abandon_all = false;  // Applied before the other two.
  std::vector<int64_t> cancelled = {};
  std::vector<Request> requests = {};
};

struct Usage {
  int64_t peak_bytes = 0;
  int64_t state_bytes = 0;  // Weights, gradients, masters and moments.
  int64_t sampler_weight_bytes = 0;
  std::optional<Traffic> traffic;
};

inline auto fields(StateFolder& folder) { return std::tie(folder.path, folder.updates); }
inline auto fields(SampleCommand& command) {
  return std::tie(command.abandon_all, command.cancelled, command.requests);
}

// One rank's models, and the commands that the controller gives it: `sample` on ranks that sample,
// and the training commands on ranks that train.
//
// A command throws an InputError or a RunError only where that leaves no other rank waiting, so the
// run can go on to save. Anything else that it throws ends the run at once.
class Worker {
 public:
  // All ranks must construct theirs at the same time. It reads no weights.
  Worker(const RunConfig& config, const ModelFolder& folder, const Cluster& cluster,
         Detokenizer detokenize, Notify notify);

  // The ranks that take commands together, with rank 0 first. Colocated, the two are one.
  const RankGroup& trainers() const { return trainers_; }
  const RankGroup& samplers() const { return samplers_; }
  int64_t rank() const { return everyone_.rank(); }
  bool trains() const { return config_.parallel.trainers(everyone_.size()).contains(rank()); }

  const Backend& backend() const { return *backend_; }
  Sampler& sampler() { return *sampler_; }
  int64_t updates() const { return training_->optimizer.updates(); }

  Nothing load(const StateFolder& folder);
  Nothing save(const StateFolder& folder);
  Nothing export_adapters(const StateFolder& folder);
  // Gives the sampler the weights of this step. Trainers and samplers all take part.
  Nothing refit(int64_t step);
  // A few passes of the sampler.
  std::vector<Completion> sample(SampleCommand command);
  PassResult run_pass(PassCommand command);
  PassResult run_teacher(PassCommand command);
  // run_pass in two steps, for columns that are in the data plane. A rank that fails to fetch them
  // then leaves no other rank waiting in a collective.
  Nothing fetch(PassCommand command);
  PassResult run_fetched(Nothing) { return run_pass(std::exchange(fetched_, {})); }
  double update(const UpdateCommand& command);
  std::vector<uint64_t> checksums(const std::vector<std::string>& paths) {
    return checksums_of(paths);
  }
  // Its traffic is that since the last call.
  Usage usage(Nothing);

 private:
  std::optional<Model> new_model(const Layout& layout, Interval ranks);
  void set_up_own_model();
  void set_up_sampler(int64_t ranks_on_host);
  void begin(Activity activity);
  void send_weights_to_samplers();
  Model* sampled_model();
  std::vector<Model*> models();

  const RunConfig& config_;
  const ModelFolder& folder_;
  Detokenizer detokenize_;
  Notify notify_;
  BlobStore* store_;
  MeshMaker meshes_;
  RankGroup everyone_;
  RankGroup trainers_;
  RankGroup samplers_;
  std::shared_ptr<const Backend> backend_;
  std::unique_ptr<TrainerRank> training_;
  std::optional<TeacherRank> teacher_;
  std::optional<Model> own_model_;  // The sampler's, unless it shares the trainer's.
  std::optional<Refit> refit_;      // Copies the masters into own_model_.
  std::optional<Residency> residency_;
  std::optional<Sampler> sampler_;
  PassCommand fetched_;
  bool has_tiles_ = false;
};

}  // namespace samestep
