#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>

#include "moe/dispatcher.h"

namespace samestep {

// A rank's part of one layer of experts, and its tokens. They depend only on the arguments.
struct DispatchedLayer {
  static constexpr int64_t kHidden = 16;

  // Every token prefers the first `favoured` experts, which crowds the first ranks.
  DispatchedLayer(const Backend& ops, const ExpertShape& shape, Interval held, int64_t seed,
                  int64_t tokens, int64_t favoured = 0)
      : ops(ops), weights{shape.activation, {}, {}, held.begin, shape.experts / held.size} {
    const at::Generator of_weights = at::detail::createCPUGenerator(0);
    for (Weight* weight : {&weights.up, &weights.down}) {
      const Tensor all = at::randn({shape.experts, kHidden, kHidden}, of_weights).mul(0.3);
      ops.pack(ops.upload(all.narrow(0, held.begin, held.size)), ops.precision(), *weight);
      weight->gradient = ops.upload(all.new_zeros(weight->shape));
    }
    const at::Generator of_tokens = at::detail::createCPUGenerator(seed + 1);
    const Tensor scores = at::randn({tokens, shape.experts}, of_tokens);
    scores.narrow(1, 0, favoured).add_(9);
    logits = ops.upload(scores).requires_grad_();
    x = ops.upload(at::randn({tokens, kHidden}, of_tokens)).requires_grad_();
    gradient = ops.upload(at::randn({tokens, kHidden}, of_tokens));
    routes = ops.route(logits, shape.routing, {});
  }

  static ExpertShape shape_of(int64_t experts, int64_t top_k) {
    return {experts, kHidden, kHidden, {top_k, true}, Activation::kSquaredRelu};
  }

  Tensor run_alone() const { return ops.experts(x, routes, weights, {}, {}); }
  Tensor run(Dispatcher& dispatcher, int64_t padded_rows) const {
    const auto run_held = [this](const Tensor& rows, const Routes& held) {
      return ops.experts(rows, held, weights, {}, {});
    };
    return dispatcher.run({x, routes, run_held, weights.up.format, padded_rows});
  }

  const Backend& ops;
  ExpertWeights weights;
  Tensor logits;
  Tensor x;
  Tensor gradient;
  Routes routes;
};

}  // namespace samestep
