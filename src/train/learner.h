#pragma once

#include <cstdint>
#include <span>

#include "moe/balance.h"
#include "train/optimizer.h"
#include "train/packing.h"

namespace samestep {

// The trainer's half of a step: from scored groups to updated masters.
class Learner {
 public:
  // `reference` may be null if the loss needs none.
  Learner(const Model& policy, const Model* reference, Optimizer& optimizer,
          const LearnerConfig& config)
      : policy_(policy), reference_(reference), optimizer_(optimizer), config_(config) {}

  // Masks samples, computes the logprobs that cannot wait for training, and assigns advantages.
  Metrics prepare(std::span<Group> groups, const Heartbeat& heartbeat) const;
  // One update for each optimizer batch. The policy is stale afterwards, until the next refit.
  Metrics train(std::span<Group> groups, int64_t rollout, const Heartbeat& heartbeat);

 private:
  int64_t batch_size(int64_t samples) const;
  bool needs_old_logprobs_first(int64_t samples) const;
  void update_selection_biases(const ExpertLoad& load);

  const Model& policy_;
  const Model* reference_;
  Optimizer& optimizer_;
  const LearnerConfig& config_;
};

}  // namespace samestep
