#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/files/model_folder.h"
#include "rollout/episode_runner.h"
#include "run/group_buffer.h"

namespace samestep {

// The sampling half of a step, from prompts to scored groups. It also runs validation.
class RolloutManager {
 public:
  // Throws an InputError unless the model can continue every prompt.
  static void check(const ModelFolder& folder, const RunConfig& config, const Edge& edge);
  // Throws an InputError if the prompts cannot fill a step.
  static DataOrder order_of(const RunConfig& config, const Edge& edge);

  RolloutManager(Generator& sampler, const ModelFolder& folder, const RunConfig& config,
                 const Edge& edge);

  const DataOrder& order() const { return order_; }
  // An upper bound, as prompts may be dropped.
  int64_t steps_left(const DataCursor& cursor) const;

  void begin(const Admission& admission);
  // Does a little work, and returns the groups that have their rewards. Throws a RunError as
  // soon as too much of a batch is unscored, whatever the rest may score.
  std::vector<PendingGroup> advance();
  void abandon_all();
  bool is_idle() const { return runner_.groups_in_flight() == 0; }
  int64_t finished_samples() const { return runner_.finished_samples(); }

  std::vector<int64_t> validation_rows(const Task& task) const;
  // Samples and scores groups that are not trained on, with validation's settings. It needs
  // is_idle().
  std::vector<Group> evaluate_rows(const Task& task, std::span<const int64_t> rows, int64_t step,
                                   const Heartbeat& heartbeat);

 private:
  // Of one batch of prompts.
  struct Tally {
    int64_t begun = 0;  // This and `finished` count groups.
    int64_t finished = 0;
    int64_t unscored = 0;  // Samples.
    std::string first_error;
  };

  EpisodeSettings settings_for(int64_t samples_per_prompt, const SamplingFilter& filter) const;
  void count_unscored(Tally& tally, int64_t batch_samples, const PendingGroup& pending,
                      int64_t samples) const;
  void count_unscored_in_training(const PendingGroup& pending, int64_t samples);
  void report_unscored(const Tally& tally, int64_t batch_samples) const;

  const RunConfig& config_;
  const Edge& edge_;
  StopRule stop_;
  DataOrder order_;
  Generator& sampler_;
  int64_t vocab_;
  EpisodeRunner runner_;
  std::map<int64_t, Tally> tallies_;  // By batch.
};

}  // namespace samestep
