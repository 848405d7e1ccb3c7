#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/convolution.h"

namespace samestep::cpu {
namespace {

// What a Mamba layer keeps for its backward pass. No state is among it: backward recomputes them.
struct MambaPass {
  MambaShape shape;
  ConvolutionPass convolution;
  MambaWeights weights;
  Tensor scanned = recycled_tensor({convolution.x.size(0), shape.inner()});

  MambaLayer view() const {
    return {shape,
            convolution.layout,
            data(convolution.x),
            data(weights.dt_bias.values),
            data(weights.a_log.values),
            data(weights.skip.values),
            data(convolution.store),
            data(convolution.out),
            data(scanned)};
  }
};

Tensor differentiate(const Kernels& kernels, const MambaPass& pass, const Tensor& dy) {
  const ConvolutionPass& convolution = pass.convolution;
  Tensor dx = recycled_tensor(convolution.x.sizes());
  const Tensor d_heads = recycled_tensor({std::ssize(convolution.layout), 3, pass.shape.heads});
  const Tensor d_convolved = recycled_tensor(convolution.out.sizes());
  kernels.scan.backward(pass.view(), {data(dy), data(dx), data(d_heads), data(d_convolved)});
  convolution.backward(d_convolved, dx);
  add_rows_to_gradient(pass.weights.dt_bias, d_heads.select(1, 0));
  add_rows_to_gradient(pass.weights.a_log, d_heads.select(1, 1));
  add_rows_to_gradient(pass.weights.skip, d_heads.select(1, 2));
  return dx;
}

}  // namespace

Tensor CpuBackend::mamba(const Tensor& projected, const MambaShape& shape,
                         const MambaWeights& weights, const RecurrentLayout& layout,
                         const Tensor& state_store) const {
  MambaPass pass{shape,
                 {kernels_.convolution, shape.convolution(), layout, projected, shape.inner(),
                  weights.taps, weights.conv_bias, state_store},
                 weights};
  Tensor y = recycled_tensor(pass.scanned.sizes());
  pass.convolution.forward();
  kernels_.scan.forward(pass.view(), data(y));
  if (state_store.defined()) return y;
  return record(std::move(y), {projected}, [this, pass = std::move(pass)](const Tensor& dy) {
    return Gradients{differentiate(kernels_, pass, dy)};
  });
}

}  // namespace samestep::cpu
