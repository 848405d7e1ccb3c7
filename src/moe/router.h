#pragma once

#include <vector>

#include "ops/backend.h"

namespace samestep {

// One layer's routing in one forward pass, for router replay and the balance loss. Running the
// layer again, as activation checkpointing does, writes the same values.
struct LayerRouting {
  Tensor replayed;        // Given before the pass, as RouterHints::replayed.
  Tensor logits;          // [rows, experts]. The pass writes this and the next.
  Tensor ids;             // [rows, top_k]
  Tensor logit_gradient;  // Given before backward, which adds it to the logits' own.
};

// One for each layer with experts. With gradients on, it must outlive the backward pass.
using RoutingTrace = std::vector<LayerRouting>;

// Backend::route, under a trace if there is one. The bias may be undefined.
Routes route_tokens(const Backend& ops, const Tensor& logits, const Routing& routing,
                    const Tensor& bias, LayerRouting* trace);

// The chosen ids as [rows, layers, top_k], still on the device.
Tensor routes_by_row(const RoutingTrace& trace);
RouteRecord record_routes(const RoutingTrace& trace);
// A trace that makes each layer choose the recorded experts.
RoutingTrace replay_routes(const Backend& ops, const RouteRecord& record, int64_t layers,
                           int64_t top_k);

}  // namespace samestep
