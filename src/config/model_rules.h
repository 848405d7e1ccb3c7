#pragma once

#include <cstdint>

#include "config/run_config.h"
#include "model/files/model_folder.h"

namespace samestep {

// The model that the run names, with the adapters that the run gives it.
ModelFolder open_model(const RunConfig& config);
ModelFolder open_teacher(const TeacherConfig& config);

// The configuration as it applies to this model on so many ranks. Keys that cannot apply are
// reported. Throws an InputError if the layout or the length limit does not suit the model.
RunConfig fitted(RunConfig config, const ModelFolder& folder, int64_t ranks, const Notify& notify);

}  // namespace samestep
