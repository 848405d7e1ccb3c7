#include "moe/router.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "ops/autograd.h"

namespace samestep {

Routes route_tokens(const Backend& ops, const Tensor& logits, const Routing& routing,
                    const Tensor& bias, LayerRouting* trace) {
  if (trace == nullptr) return ops.route(logits, routing, {bias});
  const Tensor traced = record(logits.detach(), {logits}, [trace](const Tensor& gradient) {
    const Tensor& extra = trace->logit_gradient;
    return std::vector{extra.defined() ? gradient.add(extra) : gradient};
  });
  Routes routes = ops.route(traced, routing, {bias, trace->replayed});
  trace->logits = logits.detach();
  trace->ids = routes.ids;
  return routes;
}

Tensor routes_by_row(const RoutingTrace& trace) {
  std::vector<Tensor> layers;
  for (const LayerRouting& layer : trace) layers.push_back(layer.ids);
  return at::stack(layers, 1);
}

RouteRecord record_routes(const RoutingTrace& trace) {
  return to_vector<int16_t>(routes_by_row(trace));
}

RoutingTrace replay_routes(const Backend& ops, const RouteRecord& record, int64_t layers,
                           int64_t top_k) {
  const Tensor ids = ops.upload(at::tensor(record)).view({-1, layers, top_k}).to(at::kLong);
  RoutingTrace trace(layers);
  for (int64_t layer = 0; layer < layers; ++layer) trace[layer].replayed = ids.select(1, layer);
  return trace;
}

}  // namespace samestep
