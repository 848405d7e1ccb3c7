#include <ATen/TensorOperators.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "ops/portable/recurrence.h"
#include "ops/portable/weights.h"

namespace samestep {
namespace portable {
namespace {

Tensor unit_length(const Tensor& x) {
  return x * (x.square().sum(-1, /*keepdim=*/true) + kDeltaNormEpsilon).rsqrt();
}

// The state is [heads, value_dim, key_dim].
Tensor run_delta_rule(const DeltaInputs& inputs, const DeltaShape& shape, Tensor& flat_state) {
  const auto by_head = [&](const Tensor& x) {
    return x.repeat_interleave(shape.group(), 1).unsqueeze(2).unbind();
  };
  const auto queries = by_head(inputs.queries);
  const auto keys = by_head(inputs.keys);
  const auto values = inputs.values.unbind();
  const auto writes = inputs.write_logits.sigmoid().unsqueeze(2).unbind();
  const auto decays = inputs.log_decays.exp().unsqueeze(2).unsqueeze(3).unbind();
  Tensor state = flat_state.view({shape.heads, shape.value_dim, shape.key_dim});
  std::vector<Tensor> outputs;
  for (size_t t = 0; t < values.size(); ++t) {
    state = state * decays[t];
    const Tensor error = values[t] - (state * keys[t]).sum(2);
    state = state + (writes[t] * error).unsqueeze(2) * keys[t];
    outputs.push_back((state * queries[t]).sum(2));
  }
  flat_state = state.flatten();
  return at::stack(outputs).flatten(1);
}

}  // namespace

DeltaInputs::DeltaInputs(const Tensor& convolved, const Tensor& gates, const DeltaShape& shape,
                         const DeltaWeights& weights) {
  const auto parts =
      convolved.split_with_sizes({shape.key_width(), shape.key_width(), shape.inner()}, 1);
  queries = unit_length(parts[0].unflatten(1, {-1, shape.key_dim})) * shape.query_scale();
  keys = unit_length(parts[1].unflatten(1, {-1, shape.key_dim}));
  values = parts[2].unflatten(1, {-1, shape.value_dim});
  const auto logits = gates.to(at::kFloat).chunk(2, 1);
  write_logits = logits[0];
  log_decays = -read(weights.a_log).exp() * at::softplus(logits[1] + read(weights.dt_bias));
}

}  // namespace portable

// The recurrence itself, one token at a time.
Tensor Backend::delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                           const DeltaWeights& weights, const RecurrentLayout& layout,
                           const Tensor& state_store) const {
  const Tensor x = qkv.to(at::kFloat);
  if (layout.empty()) return x.narrow(1, 0, shape.inner()) + gates.narrow(1, 0, 1);
  const Tensor taps = portable::read(weights.taps);
  const auto run = [&](Interval rows, portable::Past& past) {
    const auto own = [&](const Tensor& all) { return all.narrow(0, rows.begin, rows.size); };
    const Tensor convolved = portable::convolve(own(x), taps, {}, past.window);
    return portable::run_delta_rule({convolved, own(gates), shape, weights}, shape, past.state);
  };
  return portable::run_trees(layout, shape.convolution(), state_store, x, run);
}

}  // namespace samestep
