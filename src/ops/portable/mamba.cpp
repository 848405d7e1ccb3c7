#include <ATen/TensorOperators.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "ops/portable/recurrence.h"
#include "ops/portable/weights.h"

namespace samestep {
namespace {

using portable::read;

class MambaRecurrence {
 public:
  MambaRecurrence(const MambaShape& shape, const MambaWeights& weights)
      : shape_(shape),
        taps_(read(weights.taps)),
        conv_bias_(weights.conv_bias.values.defined() ? read(weights.conv_bias) : Tensor()),
        dt_bias_(read(weights.dt_bias)),
        rate_(-read(weights.a_log).exp()),
        skip_(read(weights.skip)) {}

  Tensor run(const Tensor& rows, portable::Past& past) const {
    const auto parts = rows.split_with_sizes({shape_.inner(), shape_.channels(), shape_.heads}, 1);
    const int64_t shared = shape_.groups * shape_.state;
    const auto xbc = portable::convolve(parts[1], taps_, conv_bias_, past.window)
                         .split_with_sizes({shape_.inner(), shared, shared}, 1);
    const Tensor x = xbc[0].unflatten(1, {shape_.heads, shape_.head_dim});
    const Tensor step = at::softplus(parts[2] + dt_bias_);
    const auto decays = (step * rate_).exp().view({-1, shape_.heads, 1, 1}).unbind();
    const auto inputs = (step.unsqueeze(2) * x).unsqueeze(3).unbind();
    const auto b = for_each_head(xbc[1]).unbind();
    const auto c = for_each_head(xbc[2]).unbind();
    Tensor state = past.state.view({shape_.heads, shape_.head_dim, -1});
    std::vector<Tensor> outputs;
    for (size_t t = 0; t < inputs.size(); ++t) {
      state = state * decays[t] + inputs[t] * b[t];
      outputs.push_back((state * c[t]).sum(2));
    }
    past.state = state.flatten();
    return (at::stack(outputs) + skip_.unsqueeze(1) * x).flatten(1) * at::silu(parts[0]);
  }

 private:
  // From [rows, groups * state] to [rows, heads, 1, state].
  Tensor for_each_head(const Tensor& shared) const {
    return shared.unflatten(1, {shape_.groups, 1, shape_.state})
        .repeat_interleave(shape_.heads / shape_.groups, 1);
  }

  MambaShape shape_;
  Tensor taps_;
  Tensor conv_bias_;
  Tensor dt_bias_;
  Tensor rate_;
  Tensor skip_;
};

}  // namespace

// The recurrence itself, one token at a time.
Tensor Backend::mamba(const Tensor& input, const MambaShape& shape, const MambaWeights& weights,
                      const RecurrentLayout& layout, const Tensor& state_store) const {
  const Tensor projected = input.to(at::kFloat);
  if (layout.empty()) return projected.narrow(1, 0, shape.inner());
  const MambaRecurrence recurrence(shape, weights);
  return portable::run_trees(layout, shape.convolution(), state_store, projected,
                             [&](Interval rows, portable::Past& past) {
                               return recurrence.run(projected.narrow(0, rows.begin, rows.size),
                                                     past);
                             });
}

}  // namespace samestep
