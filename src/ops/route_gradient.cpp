#include "ops/autograd.h"
#include "ops/backend.h"

namespace samestep {
namespace {

Tensor differentiate_route(const Tensor& logits, const Routing& routing, const Routes& routes,
                           const Tensor& dy) {
  const auto spread = [&](const Tensor& chosen) {
    return logits.new_zeros(logits.sizes()).scatter_(1, routes.ids, chosen);
  };
  const bool softmax = routing.scoring == Scoring::kSoftmax;
  // First with respect to the logarithms of the unnormalised scores.
  Tensor gradient = spread(routes.weights.mul(dy));
  if (routing.renormalise || softmax) {
    const Tensor shares =
        routing.renormalise ? spread(routes.weights.div(routing.scale)) : logits.softmax(1);
    gradient = gradient.sub(shares.mul(gradient.sum(1, /*keepdim=*/true)));
  }
  return softmax ? gradient : gradient.mul(logits.neg().sigmoid());
}

}  // namespace

Routes Backend::with_gradient(const Tensor& logits, const Routing& routing, Routes routes) {
  auto backward = [logits, routing,
                   kept = Routes{routes.ids, routes.weights.detach()}](const Tensor& dy) {
    return std::vector{differentiate_route(logits, routing, kept, dy)};
  };
  return {routes.ids, record(std::move(routes.weights), {logits}, std::move(backward))};
}

}  // namespace samestep
