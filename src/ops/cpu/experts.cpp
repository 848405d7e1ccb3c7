#include <algorithm>

#include "ops/autograd.h"
#include "ops/buffers.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/tensors.h"

namespace samestep::cpu {
namespace {

PackedAdapter view_of(const std::optional<AdapterWeights>& adapter, const Tensor& narrow) {
  if (!adapter) return {};
  return {packed(adapter->a), packed(adapter->b), adapter->scale, data(narrow)};
}

AdapterGradient gradient_of(const std::optional<AdapterWeights>& adapter, const Tensor& narrow) {
  if (!adapter) return {};
  return {data(adapter->a.gradient), data(adapter->b.gradient), data(narrow)};
}

// What a layer of experts keeps for its backward pass.
struct ExpertPass {
  ExpertBuckets buckets;
  Tensor x;
  Tensor shares;
  ExpertWeights weights;
  Tensor gates = gate_buffer();
  Tensor ups = buffer(weights.up);
  Tensor activations = buffer(weights.up);
  Tensor outputs = buffer(weights.down);
  Tensor narrow_up = narrow_buffer(weights.up_adapter);
  Tensor narrow_down = narrow_buffer(weights.down_adapter);

  Tensor buffer(const Weight& of) const { return recycled_tensor({buckets.rows(), of.shape[1]}); }
  Tensor gate_buffer() const {
    return first_projections(weights.activation) == 2 ? buffer(weights.up) : Tensor();
  }

  Tensor narrow_buffer(const std::optional<AdapterWeights>& adapter) const {
    return adapter ? buffer(adapter->a) : Tensor();
  }

  // Between the passes they are kept in the run's precision, to which most are rounded anyway.
  void convert_buffers(at::ScalarType type) {
    for (Tensor* kept : {&gates, &ups, &activations, &outputs}) {
      if (kept->defined()) *kept = recycled_as(*kept, type);
    }
  }

  ExpertLayer view(const PackedMatrix& up, const PackedMatrix& down) const {
    return {buckets,
            weights.activation,
            data(x),
            data(shares),
            up,
            down,
            data(gates),
            data(ups),
            data(activations),
            data(outputs),
            view_of(weights.up_adapter, narrow_up),
            view_of(weights.down_adapter, narrow_down),
            data(weights.up_bias.values),
            data(weights.down_bias.values)};
  }
};

Gradients differentiate_experts(const Kernels& kernels, ExpertPass& pass, const Tensor& dy) {
  const Weight& up = pass.weights.up;
  const Weight& down = pass.weights.down;
  const Tensor dx = recycled_tensor(pass.x.sizes());
  const Tensor d_shares = recycled_tensor(pass.shares.sizes());
  const Tensor d_gates = pass.gate_buffer();
  const Tensor d_ups = pass.buffer(up);
  const Tensor d_rows = pass.buffer(down);
  const Tensor d_narrow_up = pass.narrow_buffer(pass.weights.up_adapter);
  const Tensor d_narrow_down = pass.narrow_buffer(pass.weights.down_adapter);
  pass.buckets.cut_into_blocks(ExpertTiles().rows);  // Tiles are tuned for the forward products.
  kernels.experts.backward(
      pass.view(trainable(up), trainable(down)),
      {data(dy), data(dx), data(d_shares), data(up.gradient), data(down.gradient), data(d_gates),
       data(d_ups), data(d_rows), gradient_of(pass.weights.up_adapter, d_narrow_up),
       gradient_of(pass.weights.down_adapter, d_narrow_down), data(pass.weights.up_bias.gradient),
       data(pass.weights.down_bias.gradient)});
  return {dx, d_shares};
}

}  // namespace

Routes CpuBackend::route(const Tensor& logits, const Routing& routing,
                         const RouterHints& hints) const {
  const Tensor ids = recycled_tensor({logits.size(0), routing.top_k}, at::kLong);
  if (hints.replayed.defined()) {
    ids.copy_(hints.replayed);
  } else {
    std::fill_n(data<int64_t>(ids), ids.numel(), -1);
  }
  Tensor weights = recycled_tensor(ids.sizes());
  kernels_.experts.route(as_logits(logits), routing, data(hints.bias), data<int64_t>(ids),
                         data(weights));
  return with_gradient(logits, routing, {ids, std::move(weights)});
}

Tensor CpuBackend::experts(const Tensor& x, const Routes& routes, const ExpertWeights& weights,
                           const ExpertTiles& tiles, const Tensor& residual) const {
  const Interval held = weights.held();
  ExpertPass pass{{ids_of(routes.ids), routes.ids.size(1), held, held.size * weights.shares},
                  x,
                  routes.weights,
                  weights};
  pass.buckets.cut_into_blocks(tiles.rows);
  Tensor y = recycled_tensor(x.sizes());
  kernels_.experts.forward(pass.view(packed(weights.up), packed(weights.down)), tiles,
                           data(residual), data(y));
  if (!c10::GradMode::is_enabled()) return y;
  std::vector inputs{x, routes.weights};
  if (residual.defined()) inputs.push_back(residual);
  pass.x.reset();
  pass.convert_buffers(stored_type(format_of(precision())));
  auto backward = [this, pass = std::move(pass), input = saved(x),
                   count = inputs.size()](const Tensor& dy) mutable {
    pass.x = input();
    pass.convert_buffers(at::kFloat);
    Gradients gradients = differentiate_experts(kernels_, pass, dy);
    gradients.resize(count, dy);  // The residual's, if there is one.
    return gradients;
  };
  return record(std::move(y), inputs, std::move(backward));
}

void CpuBackend::sum_rows(const Tensor& rows, const RowTerms& terms, int64_t experts,
                          const Tensor& into) const {
  kernels_.experts.sum(
      {data(rows), data<int64_t>(terms.rows), data<int64_t>(terms.ids), data(terms.weights),
       into.size(0), terms.ids.size(1), experts, into.size(1)},
      nullptr, data(into));
}

}  // namespace samestep::cpu
