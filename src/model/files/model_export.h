#pragma once

#include <filesystem>
#include <optional>

#include "core/precision.h"
#include "core/types.h"
#include "model/files/model_source.h"

namespace samestep {

// Writes a plain model's weights and configs into an empty folder, with any adapter merged, and
// from a checkpoint's masters if it has them.
//
// For an adapter that changes anything, returns the share of its change to the weights that the
// rounding kept: the projection of the written change onto the exact one.
std::optional<double> export_model(const ModelSource& source, const std::filesystem::path& target,
                                   Precision precision, const Tokens& stop_ids,
                                   const Heartbeat& heartbeat);

}  // namespace samestep
