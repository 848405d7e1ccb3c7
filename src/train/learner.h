#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "objectives/mismatch.h"
#include "train/passes.h"

namespace samestep {

// Whether a group's part of the gradient follows from that group alone, so that a rollout of so
// many samples can be trained on before all of it is there.
bool can_learn_in_parts(const LearnerConfig& config, int64_t samples);

// The trainer's half of one step: from scored groups to updated masters. They come all at once, or
// in parts where that is possible.
class Learner {
 public:
  // The rollout with this number has so many samples in all.
  Learner(TrainerGroup trainers, const LearnerConfig& config, int64_t rollout, int64_t samples);

  // Masks samples, computes the logprobs that cannot wait for training, and assigns advantages.
  void prepare(std::span<Group> groups, const Heartbeat& heartbeat);
  // Accumulates gradients, and updates whenever an optimizer batch is complete. The policy is then
  // stale, until the next refit.
  void train(std::span<Group> groups, const Heartbeat& heartbeat);
  // Takes the whole rollout, once it has been trained on.
  Metrics metrics(std::span<const Group> groups) const;

 private:
  bool needs_old_logprobs_first() const;
  void update();

  const TrainerGroup trainers_;
  const LearnerConfig& config_;
  const int64_t rollout_;
  const int64_t samples_;
  const int64_t batch_size_;
  int64_t trained_ = 0;
  BatchTotals batch_;  // Since the last update.
  std::vector<Metrics> updates_;
  ExpertLoad load_;
  MismatchCheck mismatch_;
  Metrics timings_;
};

}  // namespace samestep
