#pragma once

#include "config/run_config.h"
#include "core/error.h"
#include "model/architecture.h"

namespace samestep {

// The layouts that a run uses, given those that its recipe asks for. It refuses any that the model
// does not suit. Where the sampler has another tensor size than the trainer, it has both add their
// terms in one tree, or says why they cannot.
ParallelConfig settle_layouts(const Architecture& model, const RunConfig& config, int64_t ranks,
                              const Notify& notify);

}  // namespace samestep
