#include "ops/cuda/grouped_experts.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include "ops/autograd.h"

namespace samestep::cuda {

bool GroupedExperts::takes(const Routes& routes, const ExpertWeights& weights) {
  const std::vector<int64_t>& down = weights.down.shape;
  const auto takes_width = [&](int64_t width) {
    return grouped_product_takes(down[0], routes.most_choices() + down[0], width, down[1]);
  };
  const auto takes_rank = [&](const std::optional<ExpertAdapter>& adapter) {
    return !adapter || takes_width(adapter->a.shape[1]);
  };
  return weights.up.format != WeightFormat::kFloat32 &&
         weights.down.format != WeightFormat::kFloat32 && takes_width(down[2]) &&
         takes_rank(weights.up_adapter) && takes_rank(weights.down_adapter);
}

// Each expert also gets a row of zeros, since for an empty group sm_100 returns a stray weight
// gradient. Absent choices sort last. They get no rows if their number is known, and otherwise rows
// that the products leave unwritten.
GroupedExperts::GroupedExperts(const Backend& ops, const Products& products, const Routes& routes,
                               const ExpertWeights& weights)
    : ops_(ops), products_(products), routes_(routes), weights_(weights) {
  const auto [first, count] = weights.held();
  const Tensor held = routes.ids - first;
  absent_ = (held < 0) | (held >= count);
  const Tensor experts = at::arange(count, held.options());
  const auto [sorted, order] = at::cat({held.masked_fill(absent_, count).flatten(), experts})
                                   .sort(/*stable=*/std::optional(true), 0);
  ends_ = at::searchsorted(sorted, experts, /*out_int32=*/true, /*right=*/true);
  choices_ = order.narrow(0, 0, routes.most_choices() + count).clamp_max(held.numel());
  places_ = at::empty_like(order)
                .scatter_(0, order, at::arange(order.numel(), order.options()))
                .narrow(0, 0, held.numel())
                .view(held.sizes())
                .masked_fill_(absent_, 0);
}

Tensor GroupedExperts::forward(const Tensor& x) const {
  const Tensor up = by_expert(products_.as_bf16(weights_.up));
  const Tensor sums = wide_product(spread(products_.as_bf16(x, weights_.up.format)), up.mT());
  if (weights_.up_adapter) add_term(*weights_.up_adapter, spread(x.to(at::kBFloat16)), sums);
  const Tensor inner = ops_.activate(sums, weights_.activation);
  const Tensor rows = wide_product(products_.as_bf16(inner, weights_.down.format),
                                   products_.as_bf16(weights_.down).mT());
  if (weights_.down_adapter) add_term(*weights_.down_adapter, inner.to(at::kBFloat16), rows);
  return sum_by_token(rows, routes_.weights);
}

std::vector<Tensor> GroupedExperts::backward(const Tensor& x, const Tensor& dy) const {
  TORCH_CHECK(!is_quantised(weights_.up.format) && !is_quantised(weights_.down.format),
              "8-bit weights have no backward pass.");
  const Tensor up = by_expert(weights_.up.values);
  const Tensor inputs = spread(x.to(at::kBFloat16));
  const Tensor d_outputs = spread(dy.to(at::kBFloat16));
  const Tensor shares =
      at::constant_pad_nd(routes_.weights.flatten(), {0, 1}).index_select(0, choices_).unsqueeze(1);
  const Tensor sums = wide_product(inputs, up.mT());
  if (weights_.up_adapter) add_term(*weights_.up_adapter, inputs, sums);
  const Tensor inner = [&] {
    const c10::AutoGradMode gradients(true);
    return ops_.activate(sums.requires_grad_(), weights_.activation);
  }();
  const Tensor weighted = (inner.detach() * shares).to(at::kBFloat16);
  // Before its share, so that the share's own gradient needs no second forward product.
  Tensor d_inner = product(d_outputs, weights_.down.values);
  if (weights_.down_adapter) {
    d_inner = d_inner.to(at::kFloat);
    differentiate(*weights_.down_adapter, weighted, d_outputs, d_inner);
  }
  backpropagate(inner, d_inner * shares);
  const Tensor d_sums = sums.grad().to(at::kBFloat16);
  add_to_gradient(weights_.down, d_outputs, weighted);
  add_to_gradient(weights_.up, d_sums, inputs);
  const Tensor d_inputs = wide_product(d_sums, up);
  if (weights_.up_adapter) differentiate(*weights_.up_adapter, inputs, d_sums, d_inputs);
  const Tensor d_shares = (inner.detach() * d_inner).sum(1);
  return {sum_by_token(d_inputs, {}), d_shares.take(places_).masked_fill_(absent_, 0)};
}

// The scale is applied in the FP32 sums, where it costs no rounding to BF16.
void GroupedExperts::add_term(const ExpertAdapter& adapter, const Tensor& x,
                              const Tensor& y) const {
  y.add_(product(product(x, adapter.a.values.mT()), by_expert(adapter.b.values).mT()),
         adapter.scale);
}

void GroupedExperts::differentiate(const ExpertAdapter& adapter, const Tensor& x, const Tensor& dy,
                                   const Tensor& dx) const {
  const Tensor d_narrow = product(dy, by_expert(adapter.b.values));
  add_to_gradient(adapter.b, dy, product(x, adapter.a.values.mT()), adapter.scale);
  add_to_gradient(adapter.a, d_narrow, x, adapter.scale);
  dx.add_(product(d_narrow, adapter.a.values), adapter.scale);
}

Tensor GroupedExperts::wide_product(const Tensor& a, const Tensor& b) const {
  return product(a, b).to(at::kFloat);
}

Tensor GroupedExperts::product(const Tensor& a, const Tensor& b) const {
  return products_.operators().grouped_product(a, b, ends_);
}

// SwiGLU's two matrices of an expert become one.
Tensor GroupedExperts::by_expert(const Tensor& stack) const {
  return stack.view({ends_.numel(), -1, stack.size(2)});
}

void GroupedExperts::add_to_gradient(const Weight& weight, const Tensor& d_outputs,
                                     const Tensor& inputs, float scale) const {
  if (weight.gradient.defined())
    by_expert(weight.gradient).add_(product(d_outputs.t(), inputs), scale);
}

Tensor GroupedExperts::spread(const Tensor& values) const {
  return at::constant_pad_nd(values, {0, 0, 0, 1})
      .index_select(0, choices_.div(absent_.size(1), "trunc"));
}

Tensor GroupedExperts::sum_by_token(const Tensor& rows, const Tensor& shares) const {
  Tensor sums = rows.new_empty({places_.size(0), rows.size(1)});
  ops_.sum_rows(rows, {places_, routes_.ids.masked_fill(absent_, -1), shares},
                ends_.numel() * weights_.shares, sums);
  return sums;
}

}  // namespace samestep::cuda
