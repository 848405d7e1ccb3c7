#pragma once

#include <functional>

#include "model/model.h"

namespace samestep {

class DecodeBuffers;

// Where a forward pass finds its context, and what it keeps. Any of it may be left out.
struct PassSettings {
  const Cache* cache = nullptr;
  RoutingTrace* trace = nullptr;
  bool checkpointing = false;
  Tensor residual = {};  // From the pipeline stage before.
  // Called during backward, as soon as the gradients of one of Shard::units are complete. The
  // embedding's are complete only when backward ends, and get no call.
  std::function<void(size_t unit)> on_unit_done = {};
  bool as_reference = false;  // As in ScoringOptions.
  // Holds the inputs in place of the batch, which then gives only their number. All are head rows.
  const DecodeBuffers* staged = nullptr;
};

// On the host, as Backend::rope takes them. Undefined if attention sees no positions.
Tensor rope_table(const Architecture& architecture, const Batch& batch);

// The one forward pass, from tokens to the head's input at the batch's head rows. A pipeline stage
// before the last gives the residual stream.
Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings);

}  // namespace samestep
