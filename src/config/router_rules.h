#pragma once

#include "config/run_config.h"
#include "core/types.h"
#include "model/architecture.h"

namespace samestep {

// Fits a recipe's router keys to its model. Those that cannot apply are reported.
RunConfig with_routers_of(const Architecture& model, RunConfig config, const Notify& notify);

}  // namespace samestep
