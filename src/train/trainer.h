#pragma once

#include "model/model.h"
#include "train/commands.h"
#include "train/config.h"

namespace samestep {

class Optimizer;

// One rank's part in training. All ranks run each command together.
class Trainer {
 public:
  // Each pointer may be null if no command needs it.
  Trainer(const Model& policy, const TrainerConfig& config, const Objective* objective = nullptr,
          Optimizer* optimizer = nullptr, const Model* reference = nullptr)
      : policy_(policy),
        config_(config),
        objective_(objective),
        optimizer_(optimizer),
        reference_(reference) {}

  // A gradient pass adds the gradient of the unnormalised loss to the optimizer's. A sample without
  // old logprobs takes them from the pass, which is right only before the rollout's first update.
  PassResult run(PassCommand command) const;
  // Returns the gradient's norm. The policy is stale afterwards, until the next refit or pass.
  double update(const UpdateCommand& command) const;

 private:
  const Model& policy_;
  const TrainerConfig& config_;
  const Objective* objective_;
  Optimizer* optimizer_;
  const Model* reference_;
};

}  // namespace samestep
