#pragma once

#include <span>
#include <vector>

#include "core/types.h"
#include "train/config.h"
#include "train/packing.h"
#include "train/routers.h"

namespace samestep {

struct BatchTotals {
  LossTotals loss;
  RouterTotals routers;
};

// Fills one of each sample's logprob vectors from a model's forward pass.
void compute_logprobs(const Model& model, std::span<const SampleRef> samples,
                      std::vector<float> Sample::* into, const ScoringOptions& options,
                      int64_t micro_batch_tokens, const Heartbeat& heartbeat);

// Adds the gradient of the samples' unnormalised loss to the model's weights. A sample without old
// logprobs takes them from this forward pass, which is right only before the rollout's first
// update.
BatchTotals accumulate_gradient(const Model& model, std::span<const SampleRef> samples,
                                const TrainerConfig& config, const Heartbeat& heartbeat);

}  // namespace samestep
