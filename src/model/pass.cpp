#include "model/pass.h"

#include "parallel/collectives.h"

namespace samestep {

Pass Pass::carrying(std::vector<Tensor> others) const {
  Pass pass = *this;
  pass.carried_ = std::make_shared<std::vector<Tensor>>(std::move(others));
  return pass;
}

Tensor Pass::project(const Tensor& x, const Projection& projection,
                     std::optional<Activation> activation) const {
  return ops().project(x, layer_of(projection, activation), {}, ops().activation_type());
}

Tensor Pass::logits(const Tensor& x, const Projection& projection) const {
  return ops().project(x, layer_of(projection), {}, at::kFloat);
}

// Each segment is an unsplit product, and they add up in one tree whose top is between the ranks.
Tensor Pass::project_out(const Tensor& x, const Projection& projection,
                         const Tensor& residual) const {
  const int64_t segments = model_.shard().slices[projection.weight].segments;
  const Sharding& sharding = model_.architecture().table.parameters[projection.weight].sharding;
  if (!sharding.columns || segments * place().layout.tensor == 1)
    return ops().project(x, layer_of(projection), residual, at::kFloat);
  const Tensor y = sum(sum_in_tree(
      {0, segments}, [&](int64_t segment) { return project_segment(x, projection, segment); }));
  return residual.defined() ? y.add(residual) : y;
}

Tensor Pass::project_segment(const Tensor& x, Projection projection, int64_t segment) const {
  const Boxes& boxes = model_.shard().slices[projection.weight].boxes;
  const Interval inputs = boxes[segment].columns.shifted(-boxes[0].columns.begin);
  if (place().tensor_rank() != 0 || segment != 0) projection.bias.reset();
  const Tensor own = boxes.size() == 1 ? x : x.narrow(1, inputs.begin, inputs.size).contiguous();
  return ops().project(own, layer_of(projection, {}, segment), {}, at::kFloat);
}

// All heads share the adapter's `a`, and each has its own rows of `b`.
Tensor Pass::project_by_head(const Tensor& x, ParameterId id, Summed summed) const {
  Tensor y = ops().linear_by_head(x, weight(id), summed);
  const std::optional<AdapterWeights> adapter = only_adapter(id);
  if (!adapter) return y;
  const auto times = [&](const Tensor& rows, const Weight& factor, int64_t heads) {
    const Tensor stack = rows.reshape({heads, x.size(0) * x.size(1) / heads, rows.size(2)});
    return ops().linear_by_head(stack, factor, summed);
  };
  const auto& [a, b, scale, first_output] = *adapter;
  const Tensor term = summed == Summed::kInputs
                          ? times(scaled(times(x, a, 1), scale), b, x.size(0))
                          : times(scaled(times(x, b, x.size(0)), scale), a, 1);
  return y.add(term.view_as(y));
}

Tensor Pass::all_rows(const Tensor& x) const {
  return batch_.splits_residual ? gather_rows(model_.mesh().tensor, x, batch_.rows) : x;
}

Tensor Pass::sum(const Tensor& term) const {
  const RankGroup& ranks = model_.mesh().tensor;
  return batch_.splits_residual ? sum_own_rows(ranks, term) : sum_over(ranks, term);
}

Tensor Pass::join(const Tensor& block) const {
  return batch_.splits_residual ? block : gather_rows(model_.mesh().tensor, block, batch_.rows);
}

std::span<const Adapter> Pass::adapters_of(ParameterId id) const {
  const Parameter& parameter = model_.architecture().table.parameters[id];
  return as_reference_ ? parameter.reference_adapters : parameter.adapters;
}

Linear Pass::layer_of(const Projection& projection, std::optional<Activation> activation,
                      int64_t segment) const {
  Linear layer{
      model_.weight(projection.weight, segment), weight_or_empty(projection.bias), {}, activation};
  const Slice& slice = model_.shard().slices[projection.weight];
  for (const Adapter& adapter : adapters_of(projection.weight)) {
    layer.adapters.push_back({model_.weight(adapter.a, segment), weight(adapter.b), adapter.scale,
                              slice.rows_within({0, adapter.rows.begin})});
  }
  return layer;
}

std::optional<AdapterWeights> Pass::only_adapter(ParameterId id) const {
  const std::span<const Adapter> adapters = adapters_of(id);
  if (adapters.empty()) return std::nullopt;
  return AdapterWeights{weight(adapters[0].a), weight(adapters[0].b), adapters[0].scale};
}

}  // namespace samestep
