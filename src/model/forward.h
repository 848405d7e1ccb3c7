#pragma once

#include <functional>

#include "model/batch.h"

namespace samestep {

// Where a forward pass finds its context, and what it keeps. Any of it may be left out.
struct PassSettings {
  const Cache* cache = nullptr;
  RoutingTrace* trace = nullptr;
  bool checkpointing = false;
  Tensor message = {};  // From the pipeline stage before.
  // Called during backward, as soon as the gradients of one of Shard::units are complete. The
  // embedding's are complete only when backward ends, and get no call.
  std::function<void(size_t unit)> on_unit_done = {};
  bool as_reference = false;  // As in ScoringOptions.
};

// The one forward pass of decode, prefill and training: from tokens to the head's input at the
// batch's head rows. A pipeline stage before the last returns a flat message for the next.
Tensor forward(const Model& model, const Batch& batch, const PassSettings& settings);
// The size of that message, for a micro-batch of so many rows.
int64_t message_values(const Architecture& model, const Place& place, int64_t rows);

// The part of the residual stream that a tensor rank has in training.
inline double residual_share(const Layout& layout) {
  return layout.sequence_parallel ? 1.0 / static_cast<double>(layout.tensor) : 1;
}

// The memory that `forward` takes for one of Shard::units that is a block.
Cost block_cost(const Architecture& model, const Shard& shard, size_t unit, const CostQuery& query);

}  // namespace samestep
