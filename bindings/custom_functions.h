#pragma once

#include "bindings.h"
#include "config/run_config.h"

namespace samestep {

// Parses a run's configuration, and gives it the user's loss and advantage from a
// samestep._run.custom_functions.CustomFunctions, which must outlive it. Needs the GIL.
RunConfig config_with_functions(const std::string& json, const pybind11::object& functions);

}  // namespace samestep
