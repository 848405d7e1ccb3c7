#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "train/passes.h"

namespace samestep {

// Whether a step of so many samples can be trained on before all of it is there.
bool can_learn_in_parts(const LearnerConfig& config, const Objective& objective, int64_t samples);
// The forward passes that every sample of such a step takes besides the training pass, and
// besides any teacher's.
int64_t extra_passes(const LearnerConfig& config, const Objective& objective, int64_t samples);

// The trainer's half of one step: from groups to updated master weights. The groups come all at
// once, or in parts where that is possible.
class Learner {
 public:
  // The step with this number has so many samples in all. Only some objectives have a teacher.
  Learner(TrainerGroup trainers, const LearnerConfig& config, std::unique_ptr<Objective> objective,
          int64_t rollout, int64_t samples, TrainerGroup teachers = {});

  // Runs the passes that the objective needs first, and lets it mask and prepare the samples.
  void prepare(std::span<Group> groups, const Heartbeat& heartbeat);

  // Accumulates gradients, and updates whenever an optimizer batch is complete, in each of the
  // passes over the rollout. The policy is then stale, until the next refit.
  void train(std::span<Group> groups, const Heartbeat& heartbeat);

  // Call it once, with all the step's groups, when they have been trained on.
  Metrics metrics(std::span<Group> groups);

  // Instead of training: takes held-out groups, in as many parts as suit, and then gives the
  // objective's metrics for all of them.
  void validate(std::span<Group> groups, const Heartbeat& heartbeat);
  Metrics validation_metrics() const { return objective_->validation_metrics(batch_.loss); }

 private:
  void train_once(std::span<const SampleRef> samples, const Heartbeat& heartbeat);
  void update();

  const TrainerGroup trainers_;
  const TrainerGroup teachers_;
  const LearnerConfig& config_;
  const std::unique_ptr<Objective> objective_;
  const int64_t rollout_;
  const int64_t samples_;
  const int64_t batch_size_;
  int64_t trained_ = 0;
  BatchTotals batch_;  // Since the last update.
  std::vector<Metrics> updates_;
  ExpertLoad load_;
  Metrics timings_;
};

}  // namespace samestep
