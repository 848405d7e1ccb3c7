#include <ATen/TensorOperators.h>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"
#include "ops/cuda/recurrence.h"
#include "ops/portable/recurrence.h"

namespace samestep::cuda {
namespace {

// The recurrence's backward pass. Autograd does the convolution, the norms and the gates.
struct DeltaSweeps {
  Gradients operator()(const Tensor& dy) const {
    const int64_t rows = dy.size(0);
    const auto [first, count] = platform.list<DeltaRun>(runs);
    const Tensor queries = plain(inputs.queries);
    const Tensor keys = plain(inputs.keys);
    const Tensor writes = plain(inputs.write_logits.detach().sigmoid());
    const Tensor decays = plain(inputs.log_decays.detach().exp());
    const Tensor d_out = plain(dy);
    const Tensor d_values = platform.empty(inputs.values.sizes());
    const auto terms = [&] { return platform.empty({rows, shape.heads, shape.key_dim}); };
    const std::array<Tensor, 3> d{terms(), terms(), terms()};  // Queries, keys and log decays.
    const Tensor carried = platform.empty({count, shape.state_values()});
    const Tensor marks = platform.empty({delta_marks(rows, count), shape.state_values()});
    const auto at = [&](const Tensor& tensor) { return platform.data(tensor); };
    platform.kernels.delta_backward(
        {shape, count, first, at(queries), at(keys), at(writes), at(decays), at(errors), at(d_out),
         at(d_values), at(d[0]), at(d[1]), at(d[2]), at(carried), at(marks)},
        platform.stream());
    const auto by_key_head = [&](const Tensor& of_heads) {
      return shape.group() == 1 ? of_heads : of_heads.unflatten(1, {-1, shape.group()}).sum(2);
    };
    return {by_key_head(d[0]), by_key_head(d[1]), d_values,
            (d_values * errors.view(d_values.sizes())).sum(2) * (1 - writes), d[2].sum(2)};
  }

  const Platform& platform;
  DeltaShape shape;
  Tensor runs;
  Tensor errors;
  portable::DeltaInputs inputs;
};

}  // namespace

void step_trunks(const Platform& platform, const DeltaTensors& tensors, const DeltaShape& shape,
                 const DeltaWeights& weights, const Tensor& trunks, const Tensor& store) {
  const Tensor scratch = platform.empty(tensors.qkv.sizes());
  const auto values = [&](const Weight& weight) { return platform.data(weight.values); };
  const auto [first, count] = platform.list<Trunk>(trunks);
  platform.kernels.delta_step(
      {shape, count, first, platform.data<uint16_t>(tensors.qkv),
       platform.data<uint16_t>(tensors.gates), values(weights.taps), values(weights.dt_bias),
       values(weights.a_log), platform.data(store), platform.data(tensors.out),
       platform.data(tensors.errors), platform.data(scratch)},
      platform.stream());
}

Tensor CudaBackend::delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                               const DeltaWeights& weights, const RecurrentLayout& layout,
                               const Tensor& store) const {
  const int64_t rows = qkv.size(0);
  if (rows == 0 || !platform_.takes(Path::kDeltaRule, supports(shape) && supports(layout, store)))
    return Backend::delta_rule(qkv, gates, shape, weights, layout, store);
  const bool differentiates = !store.defined() && c10::GradMode::is_enabled();
  const auto plan = recurrent_plans_.find_or_make(
      platform_, layout, RecurrenceOptions{shape.taps, store.defined(), differentiates});
  const DeltaTensors tensors{plain_bf16(qkv), plain_bf16(gates),
                             platform_.empty({rows, shape.inner()}),
                             differentiates ? platform_.empty({rows, shape.inner()}) : Tensor()};
  const Tensor states =
      store.defined() ? store : platform_.empty({plan->forks, shape.slot_values()});
  for (const Tensor& runs : {plan->trunks, plan->branches})
    step_trunks(platform_, tensors, shape, weights, runs, states);
  if (!differentiates) return tensors.out;
  // Only its gradient is wanted, so the result is left unwritten.
  const auto same_function = [=, this, errors = tensors.errors](const std::vector<Tensor>& x) {
    const portable::DeltaInputs inputs(
        convolve_rows(x[0].to(at::kFloat), weights.taps, *plan->scan), x[1], shape, weights);
    return record(
        platform_.empty({}).expand(errors.sizes()),
        {inputs.queries, inputs.keys, inputs.values, inputs.write_logits, inputs.log_decays},
        DeltaSweeps{platform_, shape, plan->runs, errors, inputs});
  };
  return with_gradient_of(same_function, {qkv, gates}, tensors.out);
}

}  // namespace samestep::cuda
