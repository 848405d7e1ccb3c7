#include "model/pass.h"

#include <ATen/ops/cat.h>

#include "ops/autograd.h"
#include "ops/buffers.h"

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

}  // namespace

Tensor Pass::project(const Tensor& x, const Projection& projection, const Tensor& residual) const {
  const Weight* bias = projection.bias ? &weight(*projection.bias) : nullptr;
  return ops().linear(x, weight(projection.weight), bias,
                      add_adapters(projection.weight, x, residual));
}

Tensor Pass::project_out(const Tensor& x, Projection projection, const Tensor& residual) const {
  if (place().tensor_rank() != 0) projection.bias.reset();
  return project(x, projection, residual);
}

std::span<const Adapter> Pass::adapters_of(ParameterId id) const {
  const Parameter& parameter = model_.architecture().table.parameters[id];
  return as_reference_ ? parameter.reference_adapters : parameter.adapters;
}

// Adapters are never merged: a small change would be lost in a BF16 weight's rounding.
Tensor Pass::add_adapters(ParameterId id, const Tensor& x, const Tensor& residual) const {
  const std::span<const Adapter> adapters = adapters_of(id);
  if (adapters.empty()) return residual;
  const Slice& slice = model_.shard().slices[id];
  std::vector<Tensor> terms;
  int64_t filled = 0;
  const auto skip_to = [&](int64_t column) {
    if (column > filled) terms.push_back(x.new_zeros({x.size(0), column - filled}));
  };
  for (const Adapter& adapter : adapters) {
    const Interval columns{slice.rows_within({0, adapter.rows.begin}),
                           slice.rows_within(adapter.rows)};
    const Tensor narrow = scaled(ops().linear(x, weight(adapter.a), nullptr, {}), adapter.scale);
    if (columns.size == slice.shape[0])
      return ops().linear(narrow, weight(adapter.b), nullptr, residual);
    skip_to(columns.begin);
    terms.push_back(ops().linear(narrow, weight(adapter.b), nullptr, {}));
    filled = columns.end();
  }
  skip_to(slice.shape[0]);
  return residual.defined() ? joined(terms).add(residual) : joined(terms);
}

std::optional<ExpertAdapter> Pass::expert_adapter(ParameterId id) const {
  const std::span<const Adapter> adapters = adapters_of(id);
  if (adapters.empty()) return std::nullopt;
  return ExpertAdapter{weight(adapters[0].a), weight(adapters[0].b), adapters[0].scale};
}

}  // namespace samestep
