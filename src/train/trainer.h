#pragma once

#include "model/model.h"
#include "train/commands.h"
#include "train/config.h"

namespace samestep {

class Optimizer;

// One rank's part in training. All ranks are given their orders together.
class Trainer {
 public:
  // `reference` and `optimizer` may be null if no order needs them.
  Trainer(const Model& policy, const Model* reference, Optimizer* optimizer,
          const TrainerConfig& config)
      : policy_(policy), reference_(reference), optimizer_(optimizer), config_(config) {}

  // A gradient pass adds the gradient of the unnormalised loss to the optimizer's. A sample without
  // old logprobs takes them from the pass, which is right only before the rollout's first update.
  PassResult run(PassCommand command) const;
  // Returns the gradient's norm. The policy is stale afterwards, until the next refit or pass.
  double update(const UpdateCommand& command) const;

 private:
  const Model& policy_;
  const Model* reference_;
  Optimizer* optimizer_;
  const TrainerConfig& config_;
};

}  // namespace samestep
