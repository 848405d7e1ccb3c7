#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/convolution.h"

namespace samestep::cpu {
namespace {

// What the delta rule keeps for its backward pass. No state is among it.
struct DeltaPass {
  DeltaShape shape;
  ConvolutionPass convolution;
  Tensor gates;
  DeltaWeights weights;
  Tensor errors;
  Tensor scales = recycled_tensor({gates.size(0), 2 * shape.key_heads});

  DeltaLayer view() const {
    return {shape,
            convolution.layout,
            data(gates),
            data(weights.dt_bias.values),
            data(weights.a_log.values),
            data(convolution.store),
            data(convolution.out),
            data(scales),
            data(errors)};
  }
};

Gradients differentiate(const Kernels& kernels, const DeltaPass& pass, const Tensor& dy) {
  const int64_t heads = pass.shape.heads;
  const Tensor d_convolved = recycled_tensor(pass.convolution.out.sizes());
  const Tensor d_gates = recycled_tensor(pass.gates.sizes());
  const Tensor d_a_log = recycled_tensor({dy.size(0), heads});
  kernels.delta.backward(pass.view(), {data(dy), data(d_convolved), data(d_gates), data(d_a_log)});
  add_rows_to_gradient(pass.weights.dt_bias, d_gates.slice(1, heads));
  add_rows_to_gradient(pass.weights.a_log, d_a_log);
  const Tensor d_qkv = recycled_tensor(d_convolved.sizes());
  pass.convolution.backward(d_convolved, d_qkv);
  return {d_qkv, d_gates};
}

}  // namespace

Tensor CpuBackend::delta_rule(const Tensor& qkv, const Tensor& gates, const DeltaShape& shape,
                              const DeltaWeights& weights, const RecurrentLayout& layout,
                              const Tensor& state_store) const {
  const bool differentiates = !state_store.defined() && c10::GradMode::is_enabled();
  Tensor y = recycled_tensor({qkv.size(0), shape.inner()});
  DeltaPass pass{
      shape,
      {kernels_.convolution, shape.convolution(), layout, qkv, 0, weights.taps, {}, state_store},
      gates,
      weights,
      differentiates ? recycled_tensor(y.sizes()) : Tensor()};
  pass.convolution.forward();
  kernels_.delta.forward(pass.view(), data(y));
  if (!differentiates) return y;
  return record(std::move(y), {qkv, gates}, [this, pass = std::move(pass)](const Tensor& dy) {
    return differentiate(kernels_, pass, dy);
  });
}

}  // namespace samestep::cpu
