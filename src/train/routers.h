#pragma once

#include "model/model.h"
#include "train/packing.h"

// A micro-batch as the routers see it.
namespace samestep {

// The trace that a micro-batch's forward pass starts from.
RoutingTrace new_trace(const Model& model, const MicroBatch& samples,
                       const ScoringOptions& options);

// As moe/balance.h defines it. Only samples that count in the loss are members.
Tensor members_of(const MicroBatch& samples, const BatchLayout& batch);

}  // namespace samestep
