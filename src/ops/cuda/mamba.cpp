#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/decode_ops.h"
#include "ops/cuda/recurrence.h"

namespace samestep::cuda {

void step_trunks(const Platform& platform, const Tensor& projected, const MambaShape& shape,
                 const MambaWeights& weights, const Tensor& trunks, const Tensor& store,
                 const Tensor& out) {
  const Tensor scratch = platform.empty({projected.size(0), shape.channels()});
  const auto values = [&](const Weight& weight) { return platform.data(weight.values); };
  const auto [first, count] = platform.list<Trunk>(trunks);
  platform.kernels.mamba_step(
      {shape, count, first, platform.data<uint16_t>(projected), values(weights.taps),
       values(weights.conv_bias), values(weights.dt_bias), values(weights.a_log),
       values(weights.skip), platform.data(store), platform.data(out), platform.data(scratch)},
      platform.stream());
}

// Every forward pass runs the recurrence. The backward pass is that of the chunked scan, which
// computes the same function with matrix products.
Tensor CudaBackend::mamba(const Tensor& projected, const MambaShape& shape,
                          const MambaWeights& weights, const RecurrentLayout& layout,
                          const Tensor& store) const {
  const bool fits = supports(shape) && supports(layout, store);
  if (projected.size(0) == 0 || !platform_.takes(Path::kMamba, fits))
    return Backend::mamba(projected, shape, weights, layout, store);
  const bool differentiates = !store.defined() && c10::GradMode::is_enabled();
  const auto plan = recurrent_plans_.find_or_make(
      platform_, layout,
      RecurrenceOptions{shape.taps, store.defined(),
                        differentiates && platform_.takes(Path::kChunkedScan)});
  const Tensor x = plain_bf16(projected);
  const Tensor states =
      store.defined() ? store : platform_.empty({plan->forks, shape.slot_values()});
  Tensor out = platform_.empty({x.size(0), shape.inner()});
  for (const Tensor& runs : {plan->trunks, plan->branches})
    step_trunks(platform_, x, shape, weights, runs, states, out);
  if (!differentiates) return out;
  const auto same_function = [this, shape, weights, plan](const std::vector<Tensor>& inputs) {
    return plan->scan ? chunked_scan(inputs[0].to(at::kFloat), shape, weights, *plan->scan)
                      : Backend::mamba(inputs[0], shape, weights, plan->layout, {});
  };
  return with_gradient_of(same_function, {projected}, std::move(out));
}

}  // namespace samestep::cuda
