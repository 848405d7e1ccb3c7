#include <ATen/ops/cat.h>

#include "ops/autograd.h"
#include "ops/backend.h"
#include "ops/buffers.h"

// The ops that are made of other ops, unless a backend fuses them.
namespace samestep {
namespace {

// Concatenates columns in recycled memory. With malloc, one such block would be stranded in every
// layer, between the small tensors that backward keeps.
Tensor joined(const std::vector<Tensor>& terms) {
  Counts widths;
  std::vector<Tensor> values;
  for (const Tensor& term : terms) {
    widths.push_back(term.size(1));
    values.push_back(term.detach());
  }
  Tensor all = recycled_beside(terms[0], {terms[0].size(0), total(widths)});
  at::cat_out(all, values, 1);
  return record(std::move(all), terms,
                [widths](const Tensor& dy) { return dy.split_with_sizes(widths, 1); });
}

Tensor add_adapters(const Backend& ops, const Tensor& x, const Linear& layer,
                    const Tensor& residual) {
  if (layer.adapters.empty()) return residual;
  const int64_t outputs = layer.weight.shape[0];
  std::vector<Tensor> terms;
  int64_t filled = 0;
  const auto skip_to = [&](int64_t column) {
    if (column > filled) terms.push_back(x.new_zeros({x.size(0), column - filled}, at::kFloat));
  };
  for (const auto& [a, b, scale, first_output] : layer.adapters) {
    const Tensor narrow = scaled(ops.linear(x, a, nullptr, {}), scale);
    if (b.shape[0] == outputs) return ops.linear(narrow, b, nullptr, residual);
    skip_to(first_output);
    terms.push_back(ops.linear(narrow, b, nullptr, {}));
    filled = first_output + b.shape[0];
  }
  skip_to(outputs);
  return residual.defined() ? joined(terms).add(residual) : joined(terms);
}

}  // namespace

Tensor Backend::project(const Tensor& x, const Linear& layer, const Tensor& residual,
                        at::ScalarType type) const {
  const Tensor sums = linear(x, layer.weight, layer.bias.values.defined() ? &layer.bias : nullptr,
                             add_adapters(*this, x, layer, residual));
  return (layer.activation ? activate(sums, *layer.activation) : sums).to(type);
}

Branch Backend::branch(const Tensor& x, const Weight& norm, float eps) const {
  return {rms_norm(x, norm, 1, eps), x};
}

Tensor Backend::prepare_heads(const Tensor& qkv, const AttentionShape& shape,
                              const HeadSteps& steps) const {
  const Tensor normalised = steps.query_norm.values.defined()
                                ? head_norm(qkv, shape, steps.query_norm, steps.key_norm, steps.eps)
                                : qkv;
  return steps.rope_table.defined() ? rope(normalised, shape, steps.rope_table) : normalised;
}

Tensor Backend::with_gate_gradient(const Tensor& x, const Tensor& logits, Gate kind,
                                   Tensor y) const {
  const auto portable = [this, kind](const std::vector<Tensor>& inputs) {
    return Backend::gate(inputs[0], inputs[1], kind);
  };
  return with_gradient_of(portable, {x, logits}, std::move(y));
}

void add_sink_gradient(const Weight& sinks, const Tensor& log_sums, const Tensor& overlaps) {
  sinks.gradient.sub_(sinks.values.sub(log_sums).exp_().mul_(overlaps).sum(0));
}

Tensor differentiate_logits(const Backend& ops,
                            const std::function<Tensor(const Tensor&)>& logits_of, const Tensor& x,
                            const Tensor& targets, const SamplingFilter& filter,
                            const Tensor& gradient) {
  const c10::AutoGradMode gradients(true);
  const Tensor leaf = x.detach().requires_grad_();
  const Tensor logits = logits_of(leaf);
  const Tensor d_logits = logits.variable_data();
  ops.differentiate_score(d_logits, targets, filter, gradient);
  backpropagate(logits, d_logits);
  return leaf.grad();
}

Tensor Backend::differentiate_head(const Tensor& x, const Weight& head, const Tensor& targets,
                                   const SamplingFilter& filter, const Tensor& gradient) const {
  const auto logits_of = [&](const Tensor& rows) { return linear(rows, head, nullptr, {}); };
  return differentiate_logits(*this, logits_of, x, targets, filter, gradient);
}

}  // namespace samestep
