#pragma once

#include "model/model.h"

namespace samestep {

// Where a forward pass finds its context, and what it keeps. The pointers may be null.
struct PassSettings {
  const Cache* cache = nullptr;
  RoutingTrace* trace = nullptr;
  bool checkpointing = false;
};

// The one forward pass, from tokens to the head's input at the batch's head rows.
Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings);

}  // namespace samestep
